# Pretrain GPT-2 124M on OpenWebText: 295 billion tokens, 491,520 a step.
#   briskgpt prepare openwebtext
#   torchrun --standalone --nproc_per_node=8 train.py config/train_gpt2.py
dataset = "openwebtext"

batch_size = 12
gradient_accumulation_steps = 40
block_size = 1024
max_iters = 600000
lr_decay_iters = 600000
weight_decay = 0.1

eval_interval = 1000
eval_iters = 200
log_interval = 10

wandb_log = True
wandb_project = "owt"
wandb_run_name = "gpt2-124M"
