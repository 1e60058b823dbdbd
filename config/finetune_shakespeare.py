# Fine-tune GPT-2 on Tiny Shakespeare. With a large GPU, add --init_from=gpt2-xl.
import time

out_dir = "out-shakespeare"
init_from = "gpt2"
dataset = "shakespeare"

# 32 rows of 1,024 tokens a step: about nine steps make one pass over the text.
batch_size = 1
gradient_accumulation_steps = 32
max_iters = 20

learning_rate = 3e-5
decay_lr = False

eval_interval = 5
eval_iters = 40
always_save_checkpoint = False

wandb_project = "shakespeare"
wandb_run_name = f"ft-{time.time()}"
