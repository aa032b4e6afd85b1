//! The owner's heartbeat, and how a standby judges it. There is no I/O here, and no clock is compared with
//! another machine's. A wrong verdict costs a failover, never data.

use std::time::Duration;

/// Between the owner's heartbeats, and between a standby's looks.
pub(super) const PERIOD: Duration = Duration::from_millis(500);
/// The most silence that one look can show. While the cluster stalls us, it stalls the owner too.
const SILENCE_PER_LOOK_MAX: Duration = Duration::from_millis(750);
const FORMAT: &str = "1";

/// The format, the client's address, a count and the gateway's label, with spaces between.
pub(super) fn heartbeat(address: &str, count: u64, label: &str) -> String {
    format!("{FORMAT} {address} {count} {label}")
}

/// The label of the gateway that has the lock. `None` if the holder is some other kind of client.
pub(super) fn gateway_label(heartbeat: &str, holder: &str) -> Option<String> {
    let [FORMAT, address, _, label] = heartbeat.splitn(4, ' ').collect::<Vec<_>>()[..] else { return None };
    (address == holder).then(|| label.replace(char::is_control, " "))
}

#[derive(Default)]
pub(super) struct Vigil {
    last: String,
    silence: Duration,
}

impl Vigil {
    /// Takes the heartbeat as it is `elapsed` after the last look, and returns for how long it has stood still.
    pub fn look(&mut self, heartbeat: &str, elapsed: Duration) -> Duration {
        if self.last == heartbeat {
            self.silence += elapsed.min(SILENCE_PER_LOOK_MAX);
        } else {
            *self = Self { last: heartbeat.to_owned(), silence: Duration::ZERO };
        }
        self.silence
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn silence_adds_up_until_the_next_beat() {
        let mut vigil = Vigil::default();
        let looks = ["a", "a", "a", "b", "b"].map(|beat| vigil.look(beat, PERIOD));
        assert_eq!(looks, [0, 1, 2, 0, 1].map(|periods| PERIOD * periods));
    }

    #[test]
    fn a_stalled_cluster_is_not_held_against_the_owner() {
        let mut vigil = Vigil::default();
        vigil.look("a", PERIOD);
        assert_eq!(vigil.look("a", Duration::from_secs(600)), SILENCE_PER_LOOK_MAX);
    }

    #[test]
    fn only_the_holders_own_heartbeat_marks_it_as_a_gateway() {
        let beat = heartbeat("192.0.2.1:0/7", 9, "gateway 2\non b");
        assert_eq!(gateway_label(&beat, "192.0.2.1:0/7").as_deref(), Some("gateway 2 on b"));
        for (beat, holder) in [(&beat[..], "192.0.2.1:0/8"), ("", ""), ("2 a 9 later", "a"), ("1 a", "a")] {
            assert_eq!(gateway_label(beat, holder), None);
        }
    }
}
