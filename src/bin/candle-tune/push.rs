//! `candle-tune push`

use candle_tune::Result;
use candle_tune::job::{Job, PushOptions, Pushed};
use indicatif::HumanBytes;
use serde_json::json;

use crate::console::Report;
use crate::flags;

#[derive(clap::Args)]
#[command(args = flags::of(&["adapter model"]))]
#[command(mut_arg("adapter", |arg| arg.value_name("DIR").required_unless_present("model").help("The folder of the adapter to upload")))]
#[command(mut_arg("model", |arg| arg.help(
    "The folder of the merged model to upload; with --adapter, the hub id to name as its base"
)))]
pub struct Args {
    /// The repository on the hub. It is created if need be
    #[arg(long, value_name = "OWNER/NAME", help_heading = "Output")]
    repo: String,
    /// Make a new repository public, and allow one that is public already
    #[arg(long, help_heading = "Output")]
    public: bool,
    /// Also share the system prompt and the tools that all training rows had
    #[arg(long, help_heading = "Output")]
    with_system_prompt: bool,
    /// List the files, and upload nothing
    #[arg(long, help_heading = "Output")]
    dry_run: bool,
}

pub fn run(args: &Args, job: Job) -> Result<Report> {
    let options = PushOptions::new().public(args.public).dry_run(args.dry_run);
    let Pushed { url, commit, is_private, files, removed, .. } =
        job.push(&args.repo, options.with_system_prompt(args.with_system_prompt))?;
    let added = files.iter().map(|(name, size)| format!("{name} ({})\n", HumanBytes(*size)));
    let mut text =
        String::from_iter(added.chain(removed.iter().map(|name| format!("{name} is removed\n"))));
    let who = if is_private { "private" } else { "public" };
    text += &match &url {
        Some(url) => format!("these are now in the {who} repository {url}"),
        None => format!("these would go to {}; nothing was uploaded", args.repo),
    };
    let names = Vec::from_iter(files.iter().map(|(name, _)| name));
    let json = json!({
        "repo": args.repo, "url": url, "commit": commit, "private": is_private, "files": names,
        "removed": removed, "bytes": files.iter().map(|(_, size)| size).sum::<u64>(),
    });
    Ok(Report { text, json })
}
