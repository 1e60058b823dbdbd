# A Llama-style model of about GPT-2 124M's size, with Muon and a warm-up, steady, decay schedule.
# One pass over the data sets the length of the run and of its schedule.
out_dir = "out-modern"
dataset = "fineweb_edu"
epochs = 1

arch = "llama"
n_layer = 12
n_head = 12
n_kv_head = 4
n_embd = 768

batch_size = 32
gradient_accumulation_steps = 1
block_size = 1024

optimizer = "muon"
schedule = "wsd"
learning_rate = 2e-3
min_lr = 0.0

eval_interval = 250
eval_iters = 8
log_interval = 10
