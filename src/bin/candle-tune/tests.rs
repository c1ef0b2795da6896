#[path = "../../../api/src/listing.rs"]
mod listing;

use clap::{Arg, CommandFactory};

use crate::cli::Cli;

/// A line for each thing that a script could depend on, so that each may be added to.
fn promises(command: &str, arg: &Arg) -> Vec<String> {
    let name = arg.get_long().map_or(format!("<{}>", arg.get_id()), |long| format!("--{long}"));
    let takes_values = arg.get_action().takes_values();
    let mut facts = vec![if takes_values { "takes a value" } else { "is a switch" }.to_owned()];
    facts.extend(arg.is_required_set().then(|| "is required".into()));
    facts.extend(
        arg.get_all_aliases().into_iter().flatten().map(|alias| format!("is also --{alias}")),
    );
    if takes_values {
        let values = arg.get_possible_values();
        let names = values.iter().flat_map(|value| value.get_name_and_aliases());
        facts.extend(names.map(|value| format!("takes {value}")));
        facts.extend(
            arg.get_default_values()
                .iter()
                .map(|value| format!("is {} by default", value.display())),
        );
    }
    facts.into_iter().map(|fact| format!("{command} {name} {fact}")).collect()
}

#[test]
fn the_flags_are_those_listed() {
    let cli = Cli::command();
    let lines = [&cli].into_iter().chain(cli.get_subcommands()).flat_map(|command| {
        command.get_arguments().flat_map(|arg| promises(command.get_name(), arg))
    });
    listing::assert_is_listed(concat!(env!("CARGO_MANIFEST_DIR"), "/api/command-line.txt"), lines);
}

#[test]
fn a_shell_expands_nothing_in_a_flag_that_is_advised() {
    let advice = crate::flags::in_place_of_options(r#"`.adapter("$HOME's run")`"#);
    assert_eq!(advice, r"--adapter '$HOME'\''s run'");
}
