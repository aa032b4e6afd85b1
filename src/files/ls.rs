//! `rocewell ls`.

use std::io::{self, BufWriter, ErrorKind, Write};

use clap::Args;
use serde_json::json;

use super::access::Access;
use super::error::{At, Error, Result, printable, refused};
use super::list::{self, Entry, Kind, is_tree};
use super::place::{Operand, Place, operand};
use crate::CommandError;

#[derive(Args)]
pub struct Arguments {
    /// A path, s3+rdma://HOST:PORT/BUCKET[/KEY] or a volume's URL, as for `cp`
    #[arg(value_parser = operand(), default_value = ".")]
    place: Operand,
    /// List all that is beneath it
    #[arg(short, long)]
    recursive: bool,
    /// Print a line of JSON for each entry
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    access: Access,
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let mut output = BufWriter::new(io::stdout().lock());
    match arguments.list(&mut output).and_then(|()| Ok(output.flush()?)) {
        Err(Error::Io(error)) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        listed => Ok(listed?),
    }
}

impl Arguments {
    fn list(&self, output: &mut impl Write) -> Result<()> {
        let (place, mut count) = (self.access.open(&self.place)?, 0);
        let mut print = |entry: Entry| {
            count += 1;
            // An empty object can mark the directory itself.
            if entry.name.is_empty() && entry.size == 0 {
                return Ok(());
            }
            Ok(writeln!(output, "{}", self.line(&entry))?)
        };
        match &place {
            Place::Volume(url) => {
                let volume = self.access.disk(url, None).at(url)?.volume();
                let rocewell::block::Volume { nsid, size, block_size, read_only, .. } = volume;
                let line = match self.json {
                    true => json!({ "name": url.export(), "kind": "volume", "size": size, "nsid": nsid, "block_size": block_size, "read_only": read_only }).to_string(),
                    false => format!("{:20} {size:>15}  {}: namespace {nsid}, blocks of {block_size}{}", "", printable(url.export()), if read_only { ", read-only" } else { "" }),
                };
                return Ok(writeln!(output, "{line}")?);
            }
            Place::Path(path) if !path.is_dir() => {
                return print(Entry::of_path(path.into(), path).at(&place)?);
            }
            Place::Object(bucket, key) if !place.is_directory() => match bucket.stat(key) {
                Err(error) if error.kind() == rocewell::ErrorKind::NotFound => {}
                found => {
                    print(Entry::of_object(key, &found.at(&place)?))?;
                    // The tree's own entries would pass for the object's neighbours.
                    let name = key.into();
                    return match is_tree(&place)? {
                        true => print(Entry { name, kind: Kind::Directory, size: 0, modified: None }),
                        false => Ok(()),
                    };
                }
            },
            _ => {}
        }
        list::visit(&place, self.recursive, &mut print)?;
        match &place {
            Place::Object(_, key) if count == 0 && !key.is_empty() => {
                refused("there is no such object, and none beneath it").at(&place)
            }
            _ => Ok(()),
        }
    }

    fn line(&self, Entry { name, kind, size, modified }: &Entry) -> String {
        // humantime cannot write an earlier time, or one after the year 9999.
        let is_writable = |time: &std::time::SystemTime| {
            time.duration_since(std::time::UNIX_EPOCH).is_ok_and(|age| age.as_secs() < 253_402_300_800)
        };
        let (name, modified) = (
            name.to_string_lossy(),
            modified.filter(is_writable).map(|time| humantime::format_rfc3339_seconds(time).to_string()),
        );
        let (word, size, mark) = match kind {
            Kind::File => ("file", Some(size), ""),
            Kind::Object => ("object", Some(size), ""),
            Kind::Directory => ("directory", None, "/"),
            Kind::Other => ("other", None, ""),
        };
        if self.json {
            return json!({ "name": name, "kind": word, "size": size, "modified": modified }).to_string();
        }
        let size = size.map(u64::to_string).unwrap_or_default();
        format!("{:20} {size:>15}  {}{mark}", modified.unwrap_or_default(), printable(&name))
    }
}
