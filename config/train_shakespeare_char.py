# A small model that learns Tiny Shakespeare from scratch, a character at a time.
out_dir = "out-shakespeare-char"
dataset = "shakespeare_char"

n_layer = 6
n_head = 6
n_embd = 384
dropout = 0.2

batch_size = 64
gradient_accumulation_steps = 1
block_size = 256
max_iters = 5000

learning_rate = 1e-3
warmup_iters = 100
lr_decay_iters = 5000
min_lr = 1e-4
beta2 = 0.99  # steps are small and noisy, so average over more of them

# It overfits well before the end; best/ keeps the weights from the turning point.
eval_interval = 250
eval_iters = 200
always_save_checkpoint = False
log_interval = 10

wandb_project = "shakespeare-char"
wandb_run_name = "mini-gpt"
