//! `rocewell completions` and `rocewell man`: both are made from the command line's own definition.

use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::CommandError;
use crate::manage::print;

pub fn completions(shell: Shell, mut root: Command) -> Result<(), CommandError> {
    let (mut script, name) = (Vec::new(), root.get_name().to_owned());
    clap_complete::generate(shell, &mut root, name, &mut script);
    Ok(print(&String::from_utf8(script)?)?)
}

/// One page that describes every subcommand.
pub fn man(root: Command) -> Result<(), CommandError> {
    let mut root = root.disable_help_subcommand(true);
    root.build();
    let (mut page, man) = (Vec::new(), Man::new(root.clone()));
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    let mut commands = Roff::new();
    commands.control("SH", ["COMMANDS"]);
    describe_subcommands(&root, &mut commands);
    commands.to_writer(&mut page)?;
    Ok(print(&String::from_utf8(page)?)?)
}

fn describe_subcommands(parent: &Command, page: &mut Roff) {
    for command in parent.get_subcommands().filter(|command| !command.is_hide_set()) {
        page.control("SS", [command.get_bin_name().unwrap_or_default()]).control("nf", []);
        for line in command.clone().render_help().to_string().lines() {
            page.text([roman(line)]);
        }
        page.control("fi", []);
        describe_subcommands(command, page);
    }
}
