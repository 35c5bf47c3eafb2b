# An encoder-decoder that reads text. T5 is exported as a stock T5, with no custom code.
model: google-t5/t5-small
out: t5-swiglu
data: pairs.jsonl
text_column: en
target_column: de
prefix: "translate English to German: "
evaluate:
  data: test_pairs.jsonl
  # It writes a translation of each row, which is slow.
  tokens: 20000
