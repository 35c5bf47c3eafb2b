"""What a user of a converted model does, in a process that cannot import ffn_surgery."""

import sys

sys.modules["ffn_surgery"] = None

import torch  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402

folder, copy = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
tokenizer = AutoTokenizer.from_pretrained(folder)
assert sum(name.endswith("gate_proj") for name, _ in model.named_modules()) == 2
assert model.generation_config.temperature == 0.7
chat = tokenizer.apply_chat_template([{"role": "user", "content": "bada"}], tokenize=False)
assert chat == "user: bada\n"

inputs = tokenizer("bada kulo", return_tensors="pt")
greedy = {"do_sample": False, "max_new_tokens": 8}
text = tokenizer.decode(model.generate(**inputs, **greedy)[0], skip_special_tokens=True)
assert len(text) > len("bada kulo")
write = pipeline("text-generation", folder, trust_remote_code=True, device="cpu")
assert write("bada kulo", **greedy)[0]["generated_text"] == text

model.save_pretrained(copy)
again = AutoModelForCausalLM.from_pretrained(copy, trust_remote_code=True)
assert torch.equal(again(**inputs).logits, model(**inputs).logits)
print("ok")
