//! Saying what a command will destroy, and asking whether it may.

use std::io::{self, BufRead, IsTerminal, Read};

use clap::Args;

use super::failure::{Code, Failure};

const REPLY_BYTES_MAX: u64 = 4096;

#[derive(Args)]
pub struct Consent {
    /// Do not ask before data is destroyed, or put at risk
    #[arg(short, long)]
    pub yes: bool,
}

impl Consent {
    /// For a command whose name does not say that data goes. Where nobody can be asked, it is refused with `cure`.
    pub fn require(&self, loss: &str, cure: &str) -> Result<(), Failure> {
        if self.yes {
            eprintln!("{loss}");
            return Ok(());
        }
        if !self.will_ask() {
            return Err(Failure::new(Code::Unconfirmed, format_args!("{loss}\nNothing was changed. {cure}")));
        }
        ask(loss)
    }

    /// A question that went to a file would look like a hang.
    pub fn will_ask(&self) -> bool {
        !self.yes && io::stdin().is_terminal() && io::stderr().is_terminal()
    }
}

pub fn ask(loss: &str) -> Result<(), Failure> {
    eprint!("{loss}\nThis cannot be undone. Go ahead? [y/N] ");
    let mut reply = String::new();
    let is_read = io::stdin().lock().take(REPLY_BYTES_MAX).read_line(&mut reply).is_ok();
    match is_read && matches!(reply.trim().to_ascii_lowercase().as_str(), "y" | "yes") {
        true => Ok(()),
        false => Err(Failure::new(Code::Unconfirmed, "Nothing was changed.")),
    }
}
