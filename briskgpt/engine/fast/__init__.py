"""The speed-ups. Each computes what the plain engine does, or falls back and says why.

engine.py                 FastEngine, which decides which of the rest apply
forward.py                runs the model with our layers, compile and recompute
layers.py                 what replaces each torch function meanwhile
linear.py                 linear layers and embeddings that accumulate gradients in place
linear_cross_entropy.py   the head and plain cross-entropy as one operation
head.py                   any head and any loss, a chunk of tokens at a time
fuse_head.py              with compile, those and their gradient as one kernel
fuse.py                   with compile, places fused.py's layers in Dynamo's graph of a block
stacked.py                with compile, one matmul for layers that share an input, and for LoRA
rope.py                   with compile, rotary positions in place
adamw.py                  clipping inside AdamW
graph.py                  the whole step as a CUDA graph
streams.py                in that graph, independent kernels side by side
fp8.py, fp8_head.py       8-bit matmuls, on request
"""
