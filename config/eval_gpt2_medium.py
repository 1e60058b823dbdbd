# The loss of OpenAI's gpt2-medium on OpenWebText, or on another --dataset.
init_from = "gpt2-medium"
eval_only = True
batch_size = 8
eval_iters = 500
