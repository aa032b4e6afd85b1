//! `rocewell arrow`: a stored table, as an IPC stream on standard output.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal};
use std::net::IpAddr;
use std::os::fd::AsFd;

use clap::Args;
use rocewell::arrow::{Bodies, Selection, Stream};
use rocewell::{Memory, object};
use rocewell_config::{Provider, Size};

use crate::CommandError;

#[derive(Args, Debug)]
pub struct Arguments {
    /// arrow://IP:PORT/BUCKET/KEY, on a direct listener. It takes AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY from
    /// the environment
    url: String,
    /// Only this column. Repeat it for more, which come in that order [default: all]
    #[arg(long = "column", value_name = "NAME")]
    columns: Vec<String>,
    /// Only one of COUNT even parts of the rows. RANK starts at 0
    #[arg(long, value_name = "RANK/COUNT", value_parser = parse_shard, default_value = "0/1")]
    shard: (u32, u32),
    /// The local address [default: by the route; on loopback, a free 127.x address]
    #[arg(long, value_name = "IP")]
    source: Option<IpAddr>,
    /// auto, verbs or soft
    #[arg(long, default_value = "auto")]
    provider: Provider,
    #[command(flatten)]
    reading: Reading,
}

#[derive(Args, Debug)]
#[command(next_help_heading = "Arrow")]
pub struct Reading {
    /// Have bodies lent by their addresses, and not sent as messages
    #[arg(long)]
    pub lent: bool,
    /// To receive in. It must hold the largest batch
    #[arg(long, value_name = "SIZE", default_value = "256MiB")]
    memory: Size,
}

impl Reading {
    pub fn bodies(&self) -> Bodies {
        if self.lent { Bodies::Lent } else { Bodies::Inline }
    }

    pub fn memory(&self) -> Result<Memory, rocewell::Error> {
        Memory::new(self.memory.0 as usize)
    }
}

fn parse_shard(text: &str) -> Result<(u32, u32), &'static str> {
    let shard = text.split_once('/').and_then(|(rank, count)| rank.parse().ok().zip(count.parse().ok()));
    shard.ok_or("write the first of eight shards as 0/8")
}

/// The library's name for it.
pub fn provider(provider: Provider) -> rocewell::Provider {
    match provider {
        Provider::Auto => rocewell::Provider::Auto,
        Provider::Verbs => rocewell::Provider::Verbs,
        Provider::Soft => rocewell::Provider::Soft,
    }
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    if io::stdout().is_terminal() {
        return Err("the stream is binary; send it to a file or a pipe".into());
    }
    let options = object::Options::from_env()?.provider(provider(arguments.provider));
    let options = arguments.source.into_iter().fold(options, object::Options::source);
    let Arguments { url, columns, shard: (rank, count), reading, .. } = arguments;
    let mut selection = Selection::default().shard(*rank, *count);
    if !columns.is_empty() {
        selection = selection.columns(columns);
    }
    let mut stream = Stream::open_selected(url, &reading.memory()?, &options, reading.bodies(), &selection)?;
    // Standard output's own buffer would look for the ends of lines.
    stream.write_to(BufWriter::new(File::from(io::stdout().as_fd().try_clone_to_owned()?)))?;
    Ok(())
}
