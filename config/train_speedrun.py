# The lowest loss in a given time: model/speedrun.py, with Muon.
# --depth sets the size, the batch and the rates. On a laptop's CPU, try --depth=2.
out_dir = "out-speedrun"
dataset = "fineweb_edu"
train_minutes = 5

arch = "speedrun"
depth = 8

optimizer = "muon"
beta1 = 0.8
beta2 = 0.99
weight_decay = 0.0
grad_clip = 0.0
schedule = "wsd"
warmup_iters = 0
min_lr = 0.0

eval_iters = 32
log_interval = 10
