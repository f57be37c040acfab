"""Exports a published encoder with Optimum, beside a copy of its settings.

usage: make_encoders.py FOLDER NAME

As on the hub, the graph is onnx/model.onnx, and ends before sentence-transformers' modules.
"""

import shutil
import sys
from pathlib import Path

import transformers as tr
from huggingface_hub import snapshot_download
from optimum.exporters.onnx import onnx_export_from_model

folder, name = Path(sys.argv[1]), sys.argv[2]
source = Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors"]))
for file in [*source.glob("*.json"), *source.glob("[0-9]*/*")]:
    (folder / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(file, folder / file.relative_to(source))
if (source / "modules.json").exists():
    model, task = tr.AutoModel.from_pretrained(source), "feature-extraction"
else:
    model, task = tr.AutoModelForSequenceClassification.from_pretrained(source), "text-classification"
onnx_export_from_model(model, folder / "onnx", task=task, do_validation=False)
