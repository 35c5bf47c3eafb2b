# An image classifier. This needs the `vision` extra.
model: google/vit-base-patch16-224
out: vit-swiglu
# With `train` and `test` inside. Show it as many subjects as you can.
data: photos/
evaluate:
  split: test
