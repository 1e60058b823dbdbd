# Fine-tune GPT-2 on Python's language reference, which comes with the interpreter.
# Small enough for a laptop: a few minutes on two cores, seconds on a GPU.
out_dir = "out-quickstart"
init_from = "gpt2"
dataset = "python_docs"

batch_size = 2
gradient_accumulation_steps = 1
block_size = 256
max_iters = 20

learning_rate = 2e-4
warmup_iters = 2
lr_decay_iters = 20
min_lr = 2e-5

eval_interval = 20
eval_iters = 4
