//! The commands that drive the admin API, as a script runs them and as a person does.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use serde_json::Value;

use crate::appliance::{Site, program, wait_for};

/// The words of `line` are its arguments.
pub fn attempt(site: &Site, line: &str) -> Output {
    site.admin(&Vec::from_iter(line.split(' ')))
}

/// What a command that must succeed prints.
#[track_caller]
pub fn run(site: &Site, line: &str) -> String {
    let output = attempt(site, line);
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn answer(site: &Site, line: &str) -> Value {
    serde_json::from_str(&run(site, &format!("{line} --json"))).unwrap()
}

/// The error of a command that must end with status 1.
#[track_caller]
pub fn failure(site: &Site, line: &str) -> Value {
    let output = attempt(site, &format!("{line} --json"));
    assert_eq!(output.status.code(), Some(1), "{line}: {output:?}");
    serde_json::from_slice(&output.stdout).unwrap()
}

/// One line of the table that the command prints must begin with these cells.
#[track_caller]
pub fn shows(site: &Site, line: &str, row: &str) {
    let table = run(site, line);
    let squeezed = |line: &str| line.split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(table.lines().any(|line| squeezed(line).starts_with(row)), "{line}:\n{table}");
}

/// A command on a terminal of its own, which has asked a question.
pub struct Prompt {
    script: Child,
    screen: PathBuf,
}

impl Prompt {
    #[track_caller]
    pub fn of(site: &Site, line: &str) -> Self {
        let (address, screen) = (site.address(9420), site.path("screen"));
        let script = Command::new("script")
            .args(["--quiet", "--return", "/dev/null", "--command"])
            .arg(format!(r#"exec "$PROGRAM" {line} --admin {address} --token-file state/admin.token"#))
            .envs([("SHELL", "/bin/sh".into()), ("PROGRAM", fs::canonicalize(program()).unwrap())])
            .current_dir(site.path(""))
            .stdin(Stdio::piped())
            .stdout(File::create(&screen).unwrap())
            .spawn();
        let mut prompt = Self { script: script.unwrap(), screen };
        wait_for("the question", || {
            assert_eq!(prompt.script.try_wait().unwrap(), None, "{line}: {}", prompt.screen());
            prompt.screen().ends_with("[y/N] ").then_some(())
        });
        prompt
    }

    pub fn screen(&self) -> String {
        fs::read_to_string(&self.screen).unwrap()
    }

    /// Returns the exit status.
    pub fn reply(&mut self, line: &str) -> i32 {
        writeln!(self.script.stdin.as_ref().unwrap(), "{line}").unwrap();
        wait_for("the command to end", || self.script.try_wait().unwrap()).code().unwrap()
    }
}

impl Drop for Prompt {
    fn drop(&mut self) {
        _ = self.script.kill();
        _ = self.script.wait();
    }
}
