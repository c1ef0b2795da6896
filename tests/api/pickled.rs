//! Weights as `torch.save` writes them.

use std::fs;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::lora::{self, LoraConfig};

use crate::support::*;

#[test]
fn models_load_as_from_safetensors() {
    for case in ["gpt2", "llama3"] {
        let model = load(fixture("pickled").join(case)).unwrap();
        assert_eq!(logits(&model), logits(&base(case)), "{case}");
        assert_eq!(lora::count(&model).unwrap(), lora::count(&base(case)).unwrap(), "{case}");
    }
}

#[test]
fn an_adapter_loads_until_safetensors_lie_beside_it() {
    let (folder, mut model) = (copy("pickled/adapter"), base("gpt2"));
    adapter::load(&mut model, &folder).unwrap();
    assert_eq!(weights(&model), weights(&adapted("gpt2")));

    lora::remove(&mut model).unwrap();
    lora::inject(&mut model, &LoraConfig::new(2)).unwrap();
    adapter::save(&model, &folder, SaveOptions::new()).unwrap();
    let mut again = base("gpt2");
    adapter::load(&mut again, &folder).unwrap();
    assert_eq!(weights(&again), weights(&model));
}

/// The error for an adapter whose weights are these bytes.
fn load_as_adapter(bytes: &[u8]) -> candle_tune::Result<lora::Plan> {
    let folder = copy("pickled/adapter");
    fs::write(folder.path().join("adapter_model.bin"), bytes).unwrap();
    adapter::load(&mut base("gpt2"), &folder)
}

#[test]
fn anything_but_plain_tensors_is_refused_by_name() {
    let cases = [
        ("class", "would run `argparse.Namespace`"),
        ("nested", "`model`, which is not a plain tensor"),
        ("repeated", "lacks data for tensor `weight`"),
    ];
    for (name, words) in cases {
        let bytes = fs::read(fixture(&format!("pickled/{name}.bin"))).unwrap();
        assert_fails(load_as_adapter(&bytes), &["adapter_model.bin", words]);
    }

    // The old format's three pickles of preamble, and then one of our own.
    let preamble = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.";
    let doubling = [&b")q\x00"[..], &b"h\x00\x86q\x00".repeat(100_000), b"."].concat();
    let cases: [(&[u8], &str); 5] = [
        (b"cbuiltins\nprint\n)R.", "would run `builtins.print`"),
        (b"X\xff\xff\xff\xffabc", "breaks off"),
        (b"h\x07.", "malformed"),
        (&doubling, "not a dictionary"),
        (&b"N".repeat(2 << 20), "far larger"),
    ];
    for (pickle, words) in cases {
        assert_fails(load_as_adapter(&[preamble, pickle].concat()), &[words]);
    }
}

#[test]
fn a_truncated_file_is_named_and_a_changed_byte_never_panics() {
    for (case, name) in
        [("gpt2", "pytorch_model.bin"), ("llama3", "pytorch_model-00001-of-00003.bin")]
    {
        let folder = copy(&format!("pickled/{case}"));
        let path = folder.path().join(name);
        let whole = fs::read(&path).unwrap();
        for len in (0..whole.len()).step_by(997).chain([whole.len() - 30]) {
            fs::write(&path, &whole[..len]).unwrap();
            assert_fails(load(&folder), &[name, "truncated"]);
        }
        // The pickle is at the start, and an archive's directory at the end.
        let places = (0..900).chain(whole.len() - 200..whole.len());
        let refused = places.filter(|&at| {
            let mut changed = whole.clone();
            changed[at] ^= [0xff, 0x01, 0x40][at % 3];
            fs::write(&path, changed).unwrap();
            load(&folder).is_err()
        });
        assert!(refused.count() > 300);
    }
}
