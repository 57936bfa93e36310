from pathlib import Path

import tokenizers
from corpora import windows_in

from tfbridge import decode_example, read_records
from tfbridge.tools.windows import documents


def test_gpt2_by_name(cli):
    Path("a.txt").write_text("Hello world\n\nThe cat sat.\n")
    flags = "--output-file-path", "out", "--seq-length", 8, "--tokenizer", "openai-community/gpt2"
    cli("windows", "--input-file-path", "a.txt", *flags, "--input-format", "text")
    (window,) = (decode_example(data)["input_ids"].tolist() for data in read_records("out"))
    assert window == [15496, 995, 50256, 464, 3797, 3332, 13, 50256]
    printed = cli(
        "windows", "--input-file-path", "a.txt", *flags, "--seq-length", 10, "--overwrite"
    )
    assert windows_in() == [[15496, 995, 198, 198, 464, 3797, 3332, 13, 198, 50256]]
    assert r"Starts with: 'Hello world\n\nThe cat sat.\n<|endoftext|>'" in printed


def test_cutting_a_long_document_changes_no_token(cli, monkeypatch):
    Path("a.txt").write_text("It's  a test,\tof 12345 naïve   words - and 🐕 more. " * 40)

    def tokens():
        flags = "--tokenizer", "openai-community/gpt2", "--seq-length", 8, "--stride", 1
        cli(
            "windows",
            "--input-file-path",
            "a.txt",
            "--output-file-path",
            "o",
            "--overwrite",
            *flags,
        )
        return list(read_records("o"))

    whole = tokens()
    monkeypatch.setattr(documents, "_MAX_PIECE", 37)
    assert tokens() == whole


def test_the_start_token_of_a_real_tokenizer(cli):
    Path("a.txt").write_text("Hello world")
    name = "FacebookAI/roberta-base"
    flags = "--eos-token", "</s>"
    assert "bos_id=0; eos_id=2" in cli(
        "windows", "a.txt", "out", "--tokenizer", name, "--seq-length", 4, *flags
    )
    assert windows_in() == [tokenizers.Tokenizer.from_pretrained(name).encode("Hello world").ids]
