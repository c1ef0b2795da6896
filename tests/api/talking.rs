//! Asking an adapter as it was trained: what it remembers of its rows, tools, and `chat`.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use candle_tune::data::{Dataset, Examples, ReadOptions};
use candle_tune::generate::GenerateConfig;
use candle_tune::job::{Event, Job};
use candle_tune::prompt::{ChatTemplate, Request};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::chats::{replies, tokenizer};
use crate::cli::{FAST, run};
use crate::exclusion::{assistant, user};
use crate::support::*;

fn tool(name: &str) -> Value {
    json!({ "name": name })
}

fn row(system: &str, tools: &[&str]) -> Value {
    let tools = Vec::from_iter(tools.iter().map(|name| tool(name)));
    json!({ "system": system, "tools": tools, "messages": [user("Hi"), assistant("Yes")] })
}

fn read(rows: &[Value], options: ReadOptions) -> Examples {
    let rows = Dataset::from_rows(rows, options).unwrap();
    rows.tokenize(&tokenizer("qwen")).unwrap()
}

fn chatml() -> ReadOptions {
    ReadOptions::new().chat_template(ChatTemplate::chatml())
}

/// The tokens before an example's first reply.
fn asked(examples: &Examples) -> &[u32] {
    &examples[0].ids()[..=examples[0].targets().next().unwrap().0]
}

#[test]
fn only_what_all_rows_of_all_files_share_is_remembered() {
    let remembered = |examples: &Examples| {
        let format = examples.prompt_format().unwrap();
        (format.system().map(String::from), format.tools().len())
    };
    let (first, brief) = (row("Be brief.", &["a", "b"]), Some("Be brief.".to_owned()));
    for (other, expected) in [
        (row("Be brief.", &["b", "a"]), (brief.clone(), 2)),
        (row("Be brief.", &["a"]), (brief.clone(), 0)),
        (row("Be long.", &["a", "b"]), (None, 2)),
        (row("", &[]), (None, 0)),
    ] {
        let rows = [first.clone(), other, first.clone()];
        assert_eq!(remembered(&read(&rows, chatml())), expected);
        let files = rows.map(|row| (read(&[row], chatml()), 1.0));
        assert_eq!(remembered(&Examples::mix(files, 0).unwrap()), expected);
    }
}

#[test]
fn a_request_gets_the_tokens_of_the_training_rows_unless_it_brings_its_own() {
    let trained = read(&[row("Be brief.", &["a"])], chatml());
    let format = trained.prompt_format().unwrap();
    for (request, like) in [
        (Request::new(), row("Be brief.", &["a"])),
        (Request::new().system("Be long."), row("Be long.", &["a"])),
        (Request::new().tools([tool("b")]), row("Be brief.", &["b"])),
        (Request::new().system("").tools([]), row("", &[])),
    ] {
        let prompt = format.prompt(&tokenizer("qwen"), &request.text("Hi")).unwrap();
        assert_eq!(prompt.ids(), asked(&read(&[like], chatml())));
    }

    let again = ReadOptions::new().prompt_format(format.clone());
    for (given, options, like, warnings) in [
        (row("", &[]), again.clone(), row("Be brief.", &["a"]), 1),
        (row("Own.", &["b"]), again.clone(), row("Own.", &["b"]), 0),
        (row("", &[]), again.clone().ignore_columns(["system", "tools"]), row("", &[]), 0),
        (row("Own.", &[]), again.clone().tools([tool("c")]), row("Own.", &["c"]), 0),
    ] {
        let (found, like) = (read(&[given], options), read(&[like], chatml()));
        assert_eq!((found[0].ids(), found.warnings().len()), (like[0].ids(), warnings));
        assert_eq!(replies(&found[0], &tokenizer("qwen")), ["Yes<|im_end|>"]);
    }
}

#[test]
fn alpacas_system_column_is_remembered_too() {
    let row = |system| json!({ "system": system, "instruction": "Hi", "output": "Yes" });
    let plain = || ReadOptions::new().chat(false);
    assert_eq!(read(&[row("")], plain()).prompt_format().unwrap().system(), None);
    let trained = read(&[row("Be brief.")], plain());
    let format = trained.prompt_format().unwrap();
    let prompt = format.prompt(&tokenizer("qwen"), &Request::new().text("Hi")).unwrap();
    assert_eq!(prompt.ids(), asked(&trained));
    assert_eq!(read(&[row("")], plain().prompt_format(format.clone()))[0].ids(), trained[0].ids());
}

#[test]
fn the_built_in_templates_teach_calls_and_not_their_results() {
    let rows = [read_json(fixture("chats/tools.jsonl"))];
    let call = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {\"city\": \"Zürich\", \"days\": 2, \"step\": 0.5}}\n</tool_call>";
    for (template, lead) in [(ChatTemplate::chatml(), ""), (ChatTemplate::plain(), " ")] {
        let examples = read(&rows, ReadOptions::new().chat_template(template));
        let expected = [call, "It is sunny."].map(|text| format!("{lead}{text}<|im_end|>"));
        assert_eq!(replies(&examples[0], &tokenizer("qwen")), expected);
    }
}

/// An adapter `a` whose answer to "b" depends on the turn before it.
fn trained() -> TempDir {
    let folder = TempDir::new().unwrap();
    let chat = |turns: &[[&str; 2]]| {
        let messages = turns.iter().flat_map(|&[asked, reply]| [user(asked), assistant(reply)]);
        json!({ "system": "Zq", "messages": Vec::from_iter(messages) }).to_string()
    };
    let rows = [chat(&[["a", "one"], ["b", "two"]]), chat(&[["b", "the"]])];
    fs::write(folder.path().join("chats.jsonl"), rows.join("\n")).unwrap();
    let flags = "--chat-template plain --targets regex:.* --steps 150 --samples 0";
    let done = run(
        &folder,
        &format!("train --model @llama/model --data chats.jsonl {flags} {FAST} --out a"),
    );
    assert_mentions(&done.stderr(), &["all rows share the system message"]);
    folder
}

fn piped(folder: &TempDir, line: &str, input: &str) -> Run {
    let mut command = Run::command(folder.path(), line, &[]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // A command that fails reads nothing.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes());
    Run(child.wait_with_output().unwrap())
}

#[test]
fn chat_keeps_its_turns_and_forgets_the_oldest_when_the_context_is_full() {
    let folder = trained();
    let done = piped(&folder, "chat --adapter a", "\u{feff}a\r\n\nb\n/clear\nb\n/exit\na\n");
    assert_eq!(String::from_utf8_lossy(&done.0.stdout), "one\ntwo\nthe\n", "{}", done.stderr());
    assert_mentions(&done.stderr(), &["using the system message"]);
    assert_eq!(piped(&folder, "chat --adapter a --json", "a").json()["text"], "one");
    piped(&folder, "chat --adapter a", "/tool 7\n").assert_fails(&["no tool was called"]);
    for file in ["README.md", "report.html", "resolved-settings.toml"] {
        assert!(!fs::read_to_string(folder.path().join("a").join(file)).unwrap().contains("Zq"));
    }

    let warnings = Arc::new(Mutex::new(String::new()));
    let seen = warnings.clone();
    let job = Job::new().adapter(folder.path().join("a")).on_event(move |event| {
        if let Event::Warning(text) = event {
            *seen.lock().unwrap() += text;
        }
    });
    let tuned = job.open().unwrap();
    let (mut chat, config) =
        (tuned.chat(Request::new()).unwrap(), GenerateConfig::new().max_tokens(4));
    for _ in 0..12 {
        chat.ask("a", &config, |_| Ok(())).unwrap();
    }
    assert_mentions(&warnings.lock().unwrap(), &["forgets the oldest 2 messages"]);
}

#[test]
fn only_a_template_that_words_a_chat_otherwise_is_warned_of() {
    let folder = TempDir::new().unwrap();
    let row = json!({ "messages": [user("a"), assistant("b")] });
    fs::write(folder.path().join("a.jsonl"), row.to_string()).unwrap();
    let same = format!("{{# a comment #}}{}", ChatTemplate::plain().source());
    fs::write(folder.path().join("same.jinja"), same).unwrap();
    let train = "train --json --model @llama/model --data a.jsonl --steps 1 --samples 0 --out a";
    run(&folder, &format!("{train} --chat-template same.jinja")).json();
    for (template, differs) in [("plain", false), ("chatml", true)] {
        let done = run(
            &folder,
            &format!("eval --json --adapter a --data a.jsonl --chat-template {template}"),
        );
        done.json();
        assert_eq!(done.stderr().contains("worded otherwise"), differs, "{template}");
    }
}

#[test]
fn chat_fills_the_other_fields_of_a_prompt_template() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("a.csv"), "q,mood,a\nthe,x,one\nthe,y,two\n").unwrap();
    let flags = "--prompt-template {mood}:{q}= --completion-column a --targets regex:.* --steps 80 --samples 0 --json";
    run(&folder, &format!("train --model @llama/model --data a.csv {flags} {FAST} --out a")).json();
    for (mood, answer) in [("x", "one"), ("y", "two")] {
        let done = piped(&folder, &format!("chat --json --adapter a --field mood={mood}"), "the");
        assert_eq!(done.json()["text"], answer);
    }
}

#[test]
fn chat_ends_a_line_as_the_prompts_ended_in_training() {
    let folder = TempDir::new().unwrap();
    let rows = [["the\n", "one"], ["cat\n", "two"]]
        .map(|[prompt, completion]| json!({ "prompt": prompt, "completion": completion }));
    fs::write(folder.path().join("a.json"), json!(rows).to_string()).unwrap();
    let flags = "--targets regex:.* --steps 80 --samples 0 --json";
    run(&folder, &format!("train --model @llama/model --data a.json {flags} {FAST} --out a"))
        .json();
    let done = piped(&folder, "chat --adapter a", "the\ncat\n");
    assert_eq!(String::from_utf8_lossy(&done.0.stdout), "one\ntwo\n");
    assert_mentions(&done.stderr(), &["each message on its own"]);
}

#[test]
fn a_file_of_tools_reads_alike_in_each_form_or_says_what_is_wrong() {
    let folder = TempDir::new().unwrap();
    let path = folder.path().join("tools.json");
    let prompt = |text: &str, template: &str| {
        fs::write(&path, text).unwrap();
        let job = Job::new().model(fixture("llama/model")).chat_template(template).tools(&path);
        job.open_lazily()?.prompt(&Request::new().text("Hi"))
    };
    let list = r#"[{"name": "a"}, {"name": "b"}]"#;
    let clean = prompt(list, "plain").unwrap();
    assert!(clean.ids().len() > prompt("[]", "plain").unwrap().ids().len());
    for text in [
        "\u{feff}{\"name\": \"a\"}\r\n{\"name\": \"b\"}\r\n",
        "[{'name': 'a'}, {'name': 'b'}]",
        &format!(r#"{{"model": "m", "tools": {list}}}"#),
    ] {
        assert_eq!(prompt(text, "plain").unwrap(), clean, "{text}");
    }
    assert_fails(prompt("", "plain"), &["tools.json is empty"]);
    assert_fails(prompt("[{", "plain"), &["tools.json is no JSON", "line 1"]);
    assert_fails(prompt(r#"[{"name": "a"}, {}]"#, "plain"), &["tool 2 has no `name`"]);

    let blind = folder.path().join("blind.jinja");
    fs::write(&blind, "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}").unwrap();
    assert_fails(prompt(list, blind.to_str().unwrap()), &["leaves out the tools", "`chatml`"]);
}
