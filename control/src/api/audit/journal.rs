//! A file of lines that is bounded by rotation. Every call blocks.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::PathBuf;

pub struct Journal {
    pub path: PathBuf,
    pub file_bytes_max: u64,
    /// How many full files are kept, as `PATH.1` and so on.
    pub rotations: usize,
}

impl Journal {
    /// Durable when it returns. The file is opened each time, so that it may be moved away or deleted.
    pub fn append(&self, lines: &str) -> io::Result<()> {
        let mut file = self.open()?;
        let mut length = file.metadata()?.len();
        if length > 0 && length + lines.len() as u64 > self.file_bytes_max {
            for age in (0..self.rotations).rev() {
                unless_absent(fs::rename(self.aged(age), self.aged(age + 1)))?;
            }
            (file, length) = (self.open()?, 0);
        }
        // A power cut or a full disk may have left half a line.
        let mut last = [b'\n'];
        if length > 0 {
            file.read_exact_at(&mut last, length - 1)?;
        }
        file.write_all([if last == [b'\n'] { "" } else { "\n" }, lines].concat().as_bytes())?;
        file.sync_data()?;
        if length == 0 {
            self.path
                .ancestors()
                .skip(1)
                .take(2)
                .try_for_each(|directory| File::open(directory)?.sync_all())?;
        }
        Ok(())
    }

    /// Newest first. What is open is not disturbed by a rotation.
    pub fn files(&self) -> io::Result<Vec<File>> {
        (0..=self.rotations).filter_map(|age| unless_absent(File::open(self.aged(age))).transpose()).collect()
    }

    fn open(&self) -> io::Result<File> {
        let open = || File::options().read(true).append(true).create(true).mode(0o600).open(&self.path);
        match unless_absent(open())? {
            Some(file) => Ok(file),
            None => {
                DirBuilder::new().mode(0o700).create(self.path.with_file_name("")).or_else(|error| {
                    if error.kind() == ErrorKind::AlreadyExists { Ok(()) } else { Err(error) }
                })?;
                open()
            }
        }
    }

    fn aged(&self, age: usize) -> PathBuf {
        if age == 0 { self.path.clone() } else { self.path.with_added_extension(age.to_string()) }
    }
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn contents(journal: &Journal) -> Vec<String> {
        journal.files().unwrap().into_iter().map(|file| io::read_to_string(file).unwrap()).collect()
    }

    #[test]
    fn the_oldest_lines_make_room() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal { path: directory.path().join("audit/log"), file_bytes_max: 4, rotations: 2 };
        (0..9).for_each(|number| journal.append(&format!("{number}\n")).unwrap());
        assert_eq!(contents(&journal), ["8\n", "6\n7\n", "4\n5\n"]);
        assert_eq!(fs::read_dir(directory.path().join("audit")).unwrap().count(), 3);
    }

    #[test]
    fn half_a_line_does_not_spoil_the_next() {
        let directory = tempfile::tempdir().unwrap();
        let journal = Journal { path: directory.path().join("log"), file_bytes_max: 100, rotations: 1 };
        fs::write(&journal.path, "whole\nhal").unwrap();
        journal.append("next\n").unwrap();
        assert_eq!(contents(&journal), ["whole\nhal\nnext\n"]);
    }
}
