# A byte-level model of 38 million weights, from scratch. First: briskgpt prepare enwik8
# The benchmark's score is bits per byte: the loss divided by ln 2.

out_dir = "out-enwik8"
dataset = "enwik8"
wandb_project = "enwik8"
wandb_run_name = "gpt-38m"

n_layer = 12
n_head = 8
n_embd = 512
dropout = 0.1

# 65,536 bytes a step, so 30,000 steps are about 22 passes over the 90 million training bytes.
batch_size = 64
gradient_accumulation_steps = 1
block_size = 1024
max_iters = 30000

learning_rate = 1e-3
min_lr = 1e-4
warmup_iters = 500
lr_decay_iters = max_iters
beta2 = 0.99

eval_interval = 1000
eval_iters = 80  # enough for all 5 million validation bytes
log_interval = 50
