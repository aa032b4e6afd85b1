//! `rocewell import`: turns the configuration of nvmet or SPDK into a config file that shows hosts the same disks.
//!
//! `nvmet` and `spdk` read their formats into a `Target`, and `convert` turns that into tables. Whatever either step
//! cannot keep goes into the `Report`. In doubt a disk, a path or a host is left out, so that access never widens.

mod access;
mod block_size;
mod configfs;
mod convert;
mod document;
mod error;
mod json;
mod nvmet;
mod report;
mod spdk;
mod target;
mod volumes;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use clap::Args;
use serde_json::Value;

use self::block_size::{BlockSizes, Stated};
use self::document::Document;
use self::error::ImportError;
use self::json::Node;
use self::report::Report;
use self::target::Target;
use crate::CommandError;
use crate::manage::print;

const FILE_BYTES_MAX: u64 = 64 << 20;

#[derive(Args)]
pub struct Arguments {
    /// A file from `nvmetcli save` or SPDK's `rpc.py save_config`, or the directory /sys/kernel/config/nvmet
    saved: PathBuf,
    /// The config file to make, which must not exist. Keys go in a new directory beside it [default: print it]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// The block size that hosts saw, where none is saved: of that device, or of all that this machine lacks
    #[arg(long, value_name = "[PATH=]BYTES")]
    block_size: Vec<Stated>,
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let Arguments { saved, output, block_size } = arguments;
    let of_the_input = |error: ImportError| report::printable(&format!("{}: {error}", saved.display()));
    let mut report = Report::default();
    let mut target = read(saved, &mut report).map_err(of_the_input)?;
    BlockSizes(block_size).complete(&mut target).map_err(of_the_input)?;
    let mut document = Document::new(output.as_deref())?;
    convert::convert(&target, &mut document, &mut report);
    let text = document.text(&report).map_err(of_the_input)?;
    match output {
        Some(path) => {
            document.save(path, &text, &mut report)?;
            print(&report.to_string())?;
        }
        None => {
            print(&text)?;
            write!(io::stderr(), "{report}")?;
        }
    }
    Ok(())
}

fn read(path: &Path, report: &mut Report) -> Result<Target, ImportError> {
    let saved = if path.is_dir() { configfs::read(path)? } else { read_json(path)? };
    let root = Node::root(&saved);
    let target = match &saved["subsystems"] {
        Value::Array(list) if list.iter().any(|each| each.get("subsystem").is_some()) => {
            spdk::read(&root, report)?
        }
        Value::Array(_) => nvmet::read(&root, report)?,
        _ => return Err(ImportError::Unrecognised),
    };
    if target.subsystems.is_empty() {
        return Err(ImportError::Empty);
    }
    Ok(target)
}

fn read_json(path: &Path) -> Result<Value, ImportError> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(FILE_BYTES_MAX + 1).read_to_end(&mut bytes))?;
    if bytes.len() as u64 > FILE_BYTES_MAX {
        return Err(ImportError::TooLarge(FILE_BYTES_MAX >> 20));
    }
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0')).ok_or(ImportError::NotText)?;
    Ok(serde_json::from_str(text.trim_start_matches('\u{feff}'))?)
}
