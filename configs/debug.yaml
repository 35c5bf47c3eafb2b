# Runs every stage on next to no data, to try a set-up. The result is not worth keeping.
tokens: 512
held_out_tokens: 64
max_length: 16
batch_tokens: 256
epochs: 0.1
evaluations: 1
