//! `candle-tune completions`

use candle_tune::Result;
use clap_complete::Shell;

use crate::console::Console;

#[derive(clap::Args)]
pub struct Args {
    /// The shell that the script is for
    shell: Shell,
}

pub fn run(args: &Args, mut cli: clap::Command, console: &Console) -> Result<()> {
    let (name, mut script) = (cli.get_name().to_owned(), Vec::new());
    clap_complete::generate(args.shell, &mut cli, &name, &mut script);
    // For bash, clap_complete 4.6 spells the hyphen in our name in two ways, and so matches no subcommand.
    let [wrong, right] = ["__subcmd__", "__"].map(|hyphen| name.replace('-', hyphen));
    console.print(&String::from_utf8_lossy(&script).replace(&wrong, &right))
}
