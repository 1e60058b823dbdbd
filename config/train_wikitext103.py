# GPT-2's smallest shape on WikiText-103, from scratch. First: briskgpt prepare wikitext103
# The loss is per GPT-2 token, so exp(loss) is not the per-word perplexity that papers give.

out_dir = "out-wikitext103"
dataset = "wikitext103"
wandb_project = "wikitext103"
wandb_run_name = "gpt2-124m"

n_layer = 12
n_head = 12
n_embd = 768
dropout = 0.1  # the set is small for this model, and it is read many times

# 131,072 tokens a step, so 15,000 steps are about 17 passes over the training split.
batch_size = 16
gradient_accumulation_steps = 8
block_size = 1024
max_iters = 15000

learning_rate = 6e-4
min_lr = 6e-5
warmup_iters = 500
lr_decay_iters = max_iters

eval_interval = 500
eval_iters = 20  # enough for the whole validation split
log_interval = 20
