//! `rocewell rm`.

use std::fs;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use clap::Args;
use rocewell::object::Bucket;

use super::access::Access;
use super::error::{At, Result, refused};
use super::list;
use super::place::{Operand, Place, operand, prefix_of};
use crate::CommandError;
use crate::manage::Consent;

#[derive(Args)]
pub struct Arguments {
    /// Paths, or s3+rdma://HOST:PORT/BUCKET/KEY, as for `cp`
    #[arg(value_parser = operand(), required = true)]
    places: Vec<Operand>,
    /// Remove all that is beneath each too
    #[arg(short, long)]
    recursive: bool,
    /// Print only errors
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    access: Access,
}

pub fn run(arguments: &Arguments) -> Result<(), CommandError> {
    let failures = arguments.places.iter().filter_map(|operand| arguments.remove(operand).err());
    let failures = Vec::from_iter(failures.map(|error| error.to_string()));
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n").into()) }
}

impl Arguments {
    fn remove(&self, operand: &Operand) -> Result<()> {
        let place = self.access.open(operand)?;
        match &place {
            Place::Path(path) => self.remove_path(path).at(&place),
            Place::Object(bucket, key) => {
                let count = self.remove_objects(&place, bucket, key).at(&place)?;
                if !self.quiet {
                    writeln!(
                        io::stdout(),
                        "removed {count} {}",
                        if count == 1 { "object" } else { "objects" }
                    )?;
                }
                Ok(())
            }
            Place::Volume(_) => refused("it is a volume; `rocewell volume delete` deletes those").at(&place),
        }
    }

    /// A link is removed, and never followed.
    fn remove_path(&self, path: &Path) -> Result<()> {
        let last = path.as_os_str().as_bytes().rsplit(|byte| *byte == b'/').find(|part| !part.is_empty());
        if matches!(last, None | Some(b"." | b"..")) {
            return refused("it does not remove /, . or ..");
        }
        // Without a last slash, which would lead through a link.
        let path = path.components().as_path();
        match fs::symlink_metadata(path)?.is_dir() {
            false => Ok(fs::remove_file(path)?),
            true if self.recursive => Ok(fs::remove_dir_all(path)?),
            true => refused("it is a directory; remove a tree with -r"),
        }
    }

    /// Returns how many.
    fn remove_objects(&self, place: &Place, bucket: &Bucket, key: &str) -> Result<u64> {
        let mut count = 0;
        if key.is_empty() && self.recursive {
            // A variable that is not set makes this of any URL.
            let loss = format!("This removes every object of the bucket {}.", bucket.url().bucket());
            self.consent
                .require(&loss, "Add --yes to remove them.")
                .or_else(|refusal| refused(refusal.to_string()))?;
        } else if key.is_empty() {
            return refused("it is a bucket; remove its objects with -r");
        } else if bucket.exists(key)? {
            bucket.delete(key)?;
            count += 1;
        }
        if self.recursive {
            list::visit(place, true, &mut |entry| {
                count += 1;
                Ok(bucket.delete(&(prefix_of(key) + &entry.name.to_string_lossy()))?)
            })?;
        }
        match count {
            0 if !self.recursive && list::is_tree(place).unwrap_or(false) => {
                refused("it is a prefix of other objects; remove a tree with -r")
            }
            0 if !key.is_empty() => refused("there is no such object, and none beneath it"),
            _ => Ok(count),
        }
    }
}
