//! Merging into a folder, without a model in memory.

use std::fs;

use candle_tune::adapter::{self, SaveOptions};
use candle_tune::candle_core::{DType, Device, Tensor, safetensors};
use candle_tune::data::Labels;
use candle_tune::lora::{self, Init, LoraConfig, Targets};
use candle_tune::merge::{MergeOptions, Merged};
use candle_tune::nn::Pass;
use candle_tune::prompt::{ChatTemplate, PromptFormat};
use candle_tune::quant::{QuantConfig, Quantization};
use candle_tune::train::{TrainConfig, Trainer};
use candle_tune::{CausalLm, Checkpoint, Classifier, ErrorKind, LoadOptions};
use serde_json::json;
use tempfile::TempDir;

use crate::classifiers::{CLASSIFIERS, model_of, scores, texts};
use crate::support::*;

pub fn saved(model: &impl candle_tune::nn::ModuleTree) -> TempDir {
    let folder = TempDir::new().unwrap();
    adapter::save(model, &folder, SaveOptions::new()).unwrap();
    folder
}

fn tensors(folder: impl AsRef<std::path::Path>) -> std::collections::HashMap<String, Tensor> {
    safetensors::load(folder.as_ref().join("model.safetensors"), &Device::Cpu).unwrap()
}

#[test]
fn a_merged_model_gives_the_logits_of_peft_in_any_number_of_shards() {
    for (case, limit) in CASES.into_iter().flat_map(|case| [(case, 1 << 30), (case, 8000)]) {
        let options = in_f32().shard_size(limit);
        let (folder, report) =
            merged(fixture(case).join("model"), fixture(case).join("adapter"), options);
        let found = load(&folder).unwrap().logits(examples(case)[0].ids(), &Pass::eval()).unwrap();
        assert_close(case, &values(&found), &reference(case, "logits")[""], 1e-4);
        assert_eq!((report.rounding_error, report.shards > 2), (0.0, limit == 8000));
        let tokenizer = |folder: &std::path::Path| fs::read(folder.join("tokenizer.json")).unwrap();
        assert_eq!(tokenizer(folder.path()), tokenizer(&fixture(case).join("model")));

        let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
        let shards =
            Vec::from_iter(files.filter(|path| path.extension().unwrap() == "safetensors"));
        assert_eq!(shards.len(), report.shards);
        for shard in shards.into_iter().map(|path| safetensors::load(path, &Device::Cpu).unwrap()) {
            assert!(
                shard.len() == 1
                    || 4 * shard.values().map(Tensor::elem_count).sum::<usize>() <= limit
            );
        }
    }
}

#[test]
fn a_tied_head_is_written_only_if_the_adapter_sets_it_apart() {
    for (target, untied) in [("c_attn", false), ("wte", true), ("lm_head", true)] {
        let mut model = base("gpt2");
        lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::names([target]))).unwrap();
        Trainer::new(TrainConfig::new().steps(3).lr(0.1))
            .fit(&mut model, &examples("gpt2"))
            .unwrap();
        let (folder, report) = merged(fixture("gpt2/model"), saved(&model), in_f32());
        assert_eq!(
            (report.untied, tensors(&folder).contains_key("lm_head.weight")),
            (untied, untied)
        );
        assert_eq!(read_json(folder.path().join("config.json"))["tie_word_embeddings"], !untied);
        assert_close(target, &logits(&load(&folder).unwrap()), &logits(&model), 1e-5);
    }
}

#[test]
fn either_end_of_a_tied_pair_or_both_may_be_in_the_file() {
    let mut model = base("stock/llama");
    adapter::load(&mut model, fixture("stock/llama/blocks")).unwrap();
    for keeps_embedding in [true, false] {
        let folder = copy("stock/llama/model");
        edit_tensors(folder.path().join("model.safetensors"), |tensors| {
            tensors.insert("lm_head.weight".into(), tensors["model.embed_tokens.weight"].clone());
            tensors.retain(|name, _| keeps_embedding || !name.contains("embed_tokens"));
        });
        let folder = merged(&folder, fixture("stock/llama/blocks"), in_f32()).0;
        assert!(!tensors(&folder).contains_key("lm_head.weight"));
        let logits = |model: &CausalLm| values(&model.logits(&STOCK_IDS, &Pass::eval()).unwrap());
        assert_close("logits", &logits(&load(&folder).unwrap()), &logits(&model), 1e-5);
    }
}

#[test]
fn the_report_says_what_rounding_did() {
    let (start, _) = merged(
        fixture("stock/llama/model"),
        fixture("stock/llama/attention"),
        MergeOptions::new().dtype(DType::BF16),
    );
    let mut model = load(&start).unwrap();
    adapter::load(&mut model, fixture("stock/llama/blocks")).unwrap();
    for (scale, warns) in [(1.0, false), (1e-3, true)] {
        lora::set_scale(&mut model, scale).unwrap();
        let (rounded, report) =
            merged(&start, saved(&model), MergeOptions::new().dtype(DType::BF16));
        let (exact, rounded, start) = (
            tensors(merged(&start, saved(&model), in_f32()).0),
            tensors(&rounded),
            tensors(&start),
        );
        assert!(
            rounded.values().all(|tensor| tensor.dtype() == DType::BF16)
                && report.dtype == DType::BF16
        );
        let (mut error, mut update, mut erased, mut changed) = (0.0, 0.0, 0.0, 0.0);
        for name in exact.keys() {
            let [exact, rounded, start] = [&exact, &rounded, &start]
                .map(|all| values(&all[name].to_dtype(DType::F32).unwrap()));
            for ((exact, rounded), start) in
                exact.iter().zip(rounded).zip(start).filter(|((exact, _), start)| **exact != *start)
            {
                (error, update) =
                    (error + (rounded - exact).powi(2), update + (exact - start).powi(2));
                (erased, changed) = (erased + f32::from(rounded == start), changed + 1.0);
            }
        }
        assert_close("error", &[report.rounding_error as f32], &[(error / update).sqrt()], 1e-4);
        assert_close("erased", &[report.erased as f32], &[erased / changed], 1e-6);
        assert_eq!(report.warning().is_some(), warns, "{report}");
        assert!(report.worst.as_ref().unwrap().1 > report.rounding_error);
    }
}

#[test]
fn a_quantized_base_is_decoded_so_that_the_result_is_the_trained_model() {
    let nf4 = QuantConfig::new(Quantization::Nf4).skip(["mlp.c_proj"]).include(["lm_head"]);
    let mut model = quantized("gpt2", nf4).unwrap();
    adapter::load(&mut model, fixture("gpt2/adapter")).unwrap();
    let logits_after = |base: &str, adapter: &std::path::Path, options| {
        logits(&load(&merged(fixture(base), adapter, options).0).unwrap())
    };
    let adapter = saved(&model);
    assert_close(
        "as trained",
        &logits_after("gpt2/model", adapter.path(), in_f32()),
        &logits(&model),
        1e-5,
    );
    let dense = logits_after("gpt2/model", adapter.path(), in_f32().quantize(None));
    assert_close("dense", &dense, &logits(&adapted("gpt2")), 1e-5);

    for case in ["gpt2+nf4", "gpt2+int8", "llama+nf4", "llama-linear-rope+fp4"] {
        let (name, dense) = (format!("quantized/{case}"), case.split('+').next().unwrap());
        let folder =
            merged(fixture(&name).join("model"), fixture(dense).join("adapter"), in_f32()).0;
        assert!(!Checkpoint::open(&folder).unwrap().is_quantized());
        let found = load(&folder).unwrap().logits(examples(dense)[2].ids(), &Pass::eval()).unwrap();
        assert_close(case, &values(&found), &reference(&name, "logits")[""], 1e-4);
    }
}

#[test]
fn a_classifier_gets_its_head_and_labels() {
    let open = |folder: &std::path::Path, options| {
        Classifier::load(&Checkpoint::open(folder).unwrap(), options).unwrap()
    };
    for case in CLASSIFIERS {
        let (name, base) = (format!("classifiers/{case}"), fixture(&model_of(case)));
        let folder = merged(&base, fixture(&name).join("adapter"), in_f32()).0;
        let model = open(folder.path(), LoadOptions::new());
        assert_close(case, &scores(&model, case), &reference(&name, "logits")[""], 1e-5);

        let labels = Labels::new(["0", "1", "2", "\"other\""]).unwrap();
        let mut model =
            open(&base, LoadOptions::new().labels(labels.clone()).quantize(Quantization::Int8));
        lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::AllLinear)).unwrap();
        Trainer::new(TrainConfig::new().steps(2).lr(0.05)).fit(&mut model, &texts(case)).unwrap();
        let found = open(merged(&base, saved(&model), in_f32()).0.path(), LoadOptions::new());
        assert!(found.has_trained_head() && *found.labels() == labels);
        assert_close(case, &scores(&found, case), &scores(&model, case), 1e-5);
    }
}

#[test]
fn another_base_is_refused_unless_it_is_meant() {
    let (adapter, other) = (
        saved(&adapted("llama")),
        merged(fixture("llama/model"), fixture("llama/adapter"), in_f32()).0,
    );
    let open = |options| Merged::open(&Checkpoint::open(&other).unwrap(), &adapter, options);
    assert_eq!(open(MergeOptions::new()).unwrap_err().kind(), ErrorKind::OtherBase);
    open(MergeOptions::new().on_other_base(true)).unwrap();

    let mut model = quantized("llama", Quantization::Nf4).unwrap();
    lora::inject(&mut model, &LoraConfig::new(2).init(Init::Loftq)).unwrap();
    let open = |options| Merged::open(&checkpoint("llama"), saved(&model), options);
    open(MergeOptions::new()).unwrap();
    assert_fails(open(MergeOptions::new().quantize(None)), &["LoftQ"]);
    assert_fails(
        Merged::open(&checkpoint("gpt2"), &adapter, MergeOptions::new()),
        &["does not fit", "no place"],
    );
}

#[test]
fn a_failed_merge_leaves_nothing_and_touches_nothing() {
    let (folder, mut model) = (TempDir::new().unwrap(), adapted("llama"));
    lora::set_scale(&mut model, 1e9).unwrap();
    let open =
        |dtype| Merged::open(&checkpoint("llama"), saved(&model), MergeOptions::new().dtype(dtype));
    assert_fails(
        open(DType::F16).unwrap().save(folder.path().join("out")),
        &["beyond the range of f16"],
    );
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
    assert_fails(open(DType::U8), &["f32, bf16 or f16"]);

    fs::write(folder.path().join("notes.txt"), "mine").unwrap();
    assert_fails(open(DType::F32).unwrap().save(&folder), &["not empty", "notes.txt"]);
    assert_fails(open(DType::F32).unwrap().save(folder.path().join("notes.txt")), &["is a file"]);
}

#[cfg(feature = "cli")]
#[test]
fn the_command_writes_a_model_that_answers_as_the_adapter_does() {
    use crate::cli::{TRAIN, run, workspace};

    let folder = workspace();
    let template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}";
    fs::write(folder.path().join("chat.jinja"), template).unwrap();
    let flags = "--chat --chat-template chat.jinja --add-tokens <new> --targets all-linear --rank 8 --warmup 0 --lr 0.02 --steps 20";
    run(&folder, &format!("{TRAIN} {flags} --out a")).json();
    let report =
        run(&folder, "merge --json --adapter a --out m --dtype f32 --shard-size 0.01").json();
    assert!(report["shards"].as_u64() > Some(1) && report["rounding_error"] == json!(0.0));
    assert_eq!(fs::read_to_string(folder.path().join("m/chat_template.jinja")).unwrap(), template);
    let answer = |source| {
        run(&folder, &format!("generate --json {source} --prompt <new> --max-tokens 8")).json()["text"].clone()
    };
    assert_eq!(answer("--model m"), answer("--adapter a"));

    run(&folder, "merge --adapter a --out m").assert_fails(&["not an empty folder"]);
    run(&folder, "merge --adapter a --out n --shard-size 0").assert_fails(&["megabytes"]);
    run(&folder, "merge --adapter a --model @gpt2/model --out n").assert_fails(&["does not fit"]);
    run(&folder, "export --adapter a --format gguf --out a.gguf")
        .assert_fails(&["new or trained tokens"]);
}

#[test]
fn a_tied_embedding_is_changed_only_where_the_head_is_known() {
    let mut model = base("gpt2");
    lora::inject(&mut model, &LoraConfig::new(2).targets(Targets::names(["wte"]))).unwrap();
    let (adapter, other) = (saved(&model), copy("gpt2/model"));
    edit_json(other.path().join("config.json"), json!({ "model_type": "biogpt" }));
    let merged = Merged::open(&Checkpoint::open(&other).unwrap(), &adapter, in_f32());
    assert_fails(merged, &["shares between layers", "gpt2, gpt_oss"]);
}

#[test]
fn the_files_of_two_tokenizers_are_not_mixed() {
    let (base, adapter) = (copy("llama/model"), copy("llama/adapter"));
    let write = |folder: &TempDir, name: &str, text: &str| {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
    };
    write(&base, "special_tokens_map.json", r#"{"eos_token": "a"}"#);
    write(&base, "chat_template.jinja", "the base's");
    write(&base, "generation_config.json", "\u{feff}{\"eos_token_id\": 0, \"top_k\": 5}");
    let (folder, _) = merged(&base, &adapter, in_f32());
    assert_eq!(read_json(folder.path().join("generation_config.json"))["top_k"], 5);

    write(
        &adapter,
        "tokenizer.json",
        &fs::read_to_string(base.path().join("tokenizer.json")).unwrap(),
    );
    write(&adapter, "tokenizer_config.json", r#"{"eos_token": "b", "chat_template": "its own"}"#);
    for name in ["rag", "tool_use"] {
        write(&adapter, &format!("additional_chat_templates/{name}.jinja"), name);
    }
    let (folder, _) = merged(&base, &adapter, in_f32());
    let has = |name| folder.path().join(name).exists();
    assert!(!has("special_tokens_map.json") && !has("chat_template.jinja"));
    assert!(
        has("additional_chat_templates/rag.jinja")
            && has("additional_chat_templates/tool_use.jinja")
    );
    let b = read_json(base.path().join("tokenizer.json"))["model"]["vocab"]["b"].clone();
    assert_eq!(
        read_json(folder.path().join("generation_config.json")),
        json!({ "eos_token_id": [0, b], "top_k": 5 })
    );
}

#[test]
fn the_default_type_is_the_bases_only_if_that_keeps_the_adapter() {
    let logits = |model: &CausalLm| values(&model.logits(&STOCK_IDS, &Pass::eval()).unwrap());
    for (dtype, scale, wanted) in [
        (DType::BF16, 1e-2, DType::F32),
        (DType::F16, 1e-3, DType::F32),
        (DType::BF16, 30.0, DType::BF16),
        (DType::F16, 30.0, DType::F16),
        (DType::F16, 1e7, DType::F32),
        (DType::F32, 1e-2, DType::F32),
    ] {
        let options = MergeOptions::new().dtype(dtype);
        let start =
            merged(fixture("stock/llama/model"), fixture("stock/llama/attention"), options).0;
        let mut model = load(&start).unwrap();
        adapter::load(&mut model, fixture("stock/llama/blocks")).unwrap();
        lora::set_scale(&mut model, scale).unwrap();
        let (folder, report) = merged(&start, saved(&model), MergeOptions::new());
        assert!(tensors(&folder).values().all(|tensor| tensor.dtype() == wanted), "{report}");
        let named = read_json(folder.path().join("config.json"))["dtype"].clone();
        assert_eq!(named.as_str().unwrap().replace("float", "f"), wanted.as_str());
        assert!(report.dtype == wanted && report.rounding_error <= 0.01);
        let avoided = report.avoided.as_ref().map(|avoided| avoided.dtype);
        assert_eq!(avoided, (dtype != wanted).then_some(dtype));
        if dtype != wanted {
            assert_mentions(
                &report.to_string(),
                &["f32 keeps the adapter", dtype.as_str(), "_proj"],
            );
        }
        if scale < 1.0 {
            let (unmerged, in_memory) = (logits(&model), TempDir::new().unwrap());
            lora::merge(&mut model).unwrap();
            model.save(&in_memory).unwrap();
            assert_close("merged", &logits(&load(&folder).unwrap()), &unmerged, 1e-5);
            assert_close("in memory", &logits(&load(&in_memory).unwrap()), &unmerged, 1e-5);
        }
    }
}

/// The folders from both ways to merge.
fn merged_both_ways(base: &TempDir, adapter: &TempDir) -> [TempDir; 2] {
    let (mut model, in_memory) = (load(base).unwrap(), TempDir::new().unwrap());
    adapter::load(&mut model, adapter).unwrap();
    lora::merge(&mut model).unwrap();
    model.save(&in_memory).unwrap();
    [merged(base, adapter, MergeOptions::new()).0, in_memory]
}

#[test]
fn every_file_has_the_chat_template_from_training() {
    let old = |name: &str| format!("{{# old {name} #}}{}", ChatTemplate::chatml().source());
    let list =
        json!(["default", "tool_use"].map(|name| json!({ "name": name, "template": old(name) })));
    for (listed, has_files) in
        [(json!(old("")), false), (list.clone(), false), (json!(old("")), true)]
    {
        let (base, adapter) = (copy("llama/model"), TempDir::new().unwrap());
        edit_json(base.path().join("tokenizer_config.json"), json!({ "chat_template": listed }));
        if has_files {
            fs::create_dir(base.path().join("additional_chat_templates")).unwrap();
            for name in ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"] {
                fs::write(base.path().join(name), old(name)).unwrap();
            }
        }
        let own = ChatTemplate::of(&Checkpoint::open(&base).unwrap().tokenizer().unwrap()).unwrap();
        let mut cases = vec![(ChatTemplate::plain(), json!(ChatTemplate::plain().source()))];
        cases.extend(own.filter(|_| listed == list).map(|own| (own, list.clone())));
        for (template, wanted) in cases {
            let format = PromptFormat::new().chat(template.clone());
            let options = SaveOptions::new().prompt_format(format.clone());
            adapter::save(&adapted("llama"), &adapter, options).unwrap();
            for folder in merged_both_ways(&base, &adapter) {
                let settings = read_json(folder.path().join("tokenizer_config.json"));
                assert_eq!(settings["chat_template"], wanted);
                let found = Checkpoint::open(&folder).unwrap();
                let in_files = ChatTemplate::of(&found.tokenizer().unwrap()).unwrap();
                assert_eq!(in_files.as_ref(), Some(&template));
                assert_eq!(found.prompt_format().unwrap().as_ref(), Some(&format));
            }
        }
    }
}

#[test]
fn new_tokens_are_listed_where_converters_look() {
    let (base, mut model) = (copy("llama/model"), base("llama"));
    let tokenizer = checkpoint("llama").tokenizer().unwrap().add_tokens(["<cup>"]).unwrap();
    lora::inject(&mut model, &LoraConfig::new(2).added_tokens(&tokenizer)).unwrap();
    let adapter = saved(&model);
    // As transformers saves them, with a token that only the older file names.
    fs::write(adapter.path().join("tokenizer_config.json"), "{}").unwrap();
    let special = json!({ "eos_token": { "content": "<|endoftext|>" } }).to_string();
    fs::write(adapter.path().join("special_tokens_map.json"), special).unwrap();
    for folder in merged_both_ways(&base, &adapter) {
        let settings = read_json(folder.path().join("tokenizer_config.json"));
        let listed = |id: &str| {
            let token = &settings["added_tokens_decoder"][id];
            json!([token["content"], token["special"]])
        };
        assert_eq!(
            [listed("0"), listed("283")],
            [json!(["<|endoftext|>", true]), json!(["<cup>", false])]
        );
        assert_eq!(settings["eos_token"], "<|endoftext|>");
    }
}

#[cfg(feature = "cli")]
#[test]
fn a_merged_model_is_asked_as_its_adapter_was_trained() {
    use crate::cli::{run, workspace};

    let rows = "instruction,input,output\nthe cat,,sat\nthe dog,,ran\n";
    let template = "--prompt-template Q:{instruction}\\nA: --completion-column output";
    for (index, flags) in ["", template, "--chat-template plain"].into_iter().enumerate() {
        let folder = workspace();
        fs::write(folder.path().join("data.csv"), rows).unwrap();
        let train =
            "train --json --model @llama/model --data data.csv --targets all-linear --lr 1e-3";
        run(&folder, &format!("{train} --steps 3 {flags} --out a")).json();
        run(&folder, "merge --json --adapter a --out m").json();
        run(&folder, "quantize --json --model m --quantize int8 --out q").json();
        let answer = |source: &str| {
            let line = format!("generate --json {source} --prompt cat --max-tokens 8");
            run(&folder, &line).json()["text"].clone()
        };
        let wanted = answer("--adapter a");
        assert!(answer("--model m") == wanted && answer("--model m --raw") != wanted, "{index}");
        let [adapted, merged] = ["--adapter a", "--model m"]
            .map(|source| run(&folder, &format!("eval --json {source} --data data.csv")).json());
        let loss = |report: &serde_json::Value| [report["loss"].as_f64().unwrap() as f32];
        assert_close("loss", &loss(&merged), &loss(&adapted), 1e-5);
        let format =
            |name| Checkpoint::open(folder.path().join(name)).unwrap().prompt_format().unwrap();
        assert_eq!(format("q"), adapter::inspect(folder.path().join("a")).unwrap().prompt_format);

        run(&folder, "merge --json --model m --adapter @llama/adapter --out n").json();
        assert_eq!(format("n"), None);
    }
}
