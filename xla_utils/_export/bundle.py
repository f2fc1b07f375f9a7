"""The stored form of a program: a folder with one safetensors file, which is replaced atomically."""

import hashlib
import json
import os
import uuid
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from xla_utils._export.program import Code, Input, Program

FORMAT_VERSION = 2
_FILE_NAME = "exported.safetensors"


def write(program: Program, folder: Path) -> None:
    """Format 1 holds one code, and format 2 one for each batch size."""
    version = 2 if program.batch_sizes else 1
    codes = [{"parameters": code.parameters, "asserts": code.asserts} for code in program.codes]
    manifest = json.dumps(
        {
            "torch_xla_version": program.torch_xla_version,
            "inputs": [
                {"label": label, "shape": shape, "dtype": str(dtype).removeprefix("torch.")}
                for label, shape, dtype in program.inputs
            ],
            "weights": list(program.weights),
            **(codes[0] if version == 1 else {"batch_sizes": dict(zip(program.batch_sizes, codes))}),
        }
    )
    tensors = {f"weight.{i}": weight.contiguous() for i, weight in enumerate(program.weights.values())}
    for code in program.codes:
        for form, data in (("stablehlo", code.stablehlo), ("hlo", code.hlo)):
            tensors[_key(form, code.batch_size)] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    header = {"format_version": str(version), "manifest": manifest, "sha256": _digest(manifest, tensors)}

    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f".{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            file.write(safetensors.torch.save(tensors, header))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(folder / _FILE_NAME)
    finally:
        partial.unlink(missing_ok=True)


def read(folder: Path) -> Program:
    path = folder / _FILE_NAME
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no {_FILE_NAME}; pass the folder given to Exported.save")
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            header = file.metadata() or {}
            _check_version(path, header.get("format_version", ""))
            # Copied, since the file is mapped and may be overwritten.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise _damaged(path, str(error)) from error
    # XLA does not survive all damaged code, so nothing reaches it unchecked.
    if header.get("sha256") != _digest(header.get("manifest", ""), tensors):
        raise _damaged(path, "its checksum does not match")
    manifest = json.loads(header["manifest"])
    if ("batch_sizes" in manifest) != (int(header["format_version"]) == 2):
        raise _damaged(path, "its format version does not match its manifest")

    def code(size: int | None, entry: dict[str, Any]) -> Code:
        stablehlo, hlo = (tensors[_key(form, size)].numpy().tobytes() for form in ("stablehlo", "hlo"))
        return Code(size, stablehlo, hlo, entry["parameters"], entry["asserts"])

    codes = [code(int(size), entry) for size, entry in manifest.get("batch_sizes", {}).items()]
    return Program(
        torch_xla_version=manifest["torch_xla_version"],
        inputs=[Input(i["label"], tuple(i["shape"]), getattr(torch, i["dtype"])) for i in manifest["inputs"]],
        weights={name: tensors[f"weight.{i}"] for i, name in enumerate(manifest["weights"])},
        codes=codes or [code(None, manifest)],
    )


def _key(form: str, batch_size: int | None) -> str:
    return form if batch_size is None else f"{form}.{batch_size}"


def _check_version(path: Path, version: str) -> None:
    if not version.isdecimal() or int(version) < 1:
        raise _damaged(path, "it has no format version")
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade torch-tpu-embed"
        )


def _digest(manifest: str, tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for key, tensor in sorted(tensors.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _damaged(path: Path, reason: str) -> ValueError:
    return ValueError(f"{path} is damaged ({reason}); restore it from a copy, or export it again")
