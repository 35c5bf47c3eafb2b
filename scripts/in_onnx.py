"""For runtimes.py: export with optimum, and put the outputs in place of the ids in a file."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import transformers

folder, path = sys.argv[1:]
config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
task = "feature-extraction" if config.model_type == "bert" else "text-generation"
with tempfile.TemporaryDirectory() as out:
    command = [Path(sys.executable).with_name("optimum-cli"), "export", "onnx", "-m", folder, out]
    flags = ["--task", task, "--library-name", "transformers", "--trust-remote-code"]
    subprocess.run([*map(str, command), *flags], check=True)
    if not Path(out, "tokenizer.json").is_file():
        sys.exit("optimum could not load the tokenizer.")
    session = onnxruntime.InferenceSession(f"{out}/model.onnx")
    ids = np.load(path)[None]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    inputs["position_ids"] = np.arange(ids.size)[None]
    outputs = session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()})
np.save(path, outputs[0][0])
