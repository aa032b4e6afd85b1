// The appliance that the library's examples run against. They `include!` this file, so it stands alone.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};

pub struct Appliance(Child, #[allow(dead_code)] tempfile::TempDir);

/// Returns it once it is ready, with the URL of a volume of 128 blocks of 4096 bytes.
pub fn start() -> (Appliance, String) {
    let ip = format!("127.{}.{}.{}", fastrand::u8(1..255), fastrand::u8(..), fastrand::u8(1..255));
    let directory = tempfile::tempdir().unwrap();
    // Cargo does not tell an example where the program is, or even build it.
    let mut command = Command::new(env!("CARGO"));
    command.args([
        "run",
        "--quiet",
        "--manifest-path",
        concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"),
        "--",
    ]);
    command.args(["serve", "--device", &ip, "--admin-listen", &ip, "--state-dir"]).arg(directory.path());
    let mut appliance = Appliance(command.stdout(Stdio::piped()).spawn().unwrap(), directory);
    let greeting = BufReader::new(appliance.0.stdout.as_mut().unwrap()).lines().next();
    assert!(greeting.is_some(), "the appliance did not start");
    (appliance, format!("direct://{ip}:4420"))
}

impl Drop for Appliance {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
