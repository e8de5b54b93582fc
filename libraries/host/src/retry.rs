//! When to try again, after a pause that doubles each time.

use std::time::{Duration, Instant};

const FIRST_PAUSE: Duration = Duration::from_secs(5);
/// A controller that comes back must not meet every node's questions at once.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Retry(Option<(Instant, Duration)>);

impl Retry {
    pub fn is_untried(&self) -> bool {
        self.0.is_none()
    }

    /// A yes counts as a try.
    pub fn is_due(&mut self) -> bool {
        self.is_due_at(Instant::now())
    }

    fn is_due_at(&mut self, now: Instant) -> bool {
        let pause = match self.0 {
            Some((tried, pause)) if now < tried + pause => return false,
            Some((_, pause)) => (2 * pause).min(LONGEST_PAUSE),
            None => FIRST_PAUSE,
        };
        self.0 = Some((now, pause));
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tries_grow_rarer_and_never_stop() {
        let (mut retry, start) = (Retry::default(), Instant::now());
        let rounds = (0..100).filter(|&round| retry.is_due_at(start + round * 2 * FIRST_PAUSE));
        assert_eq!(rounds.collect::<Vec<_>>(), [0, 1, 2, 4, 8, 16, 32, 62, 92]);
    }
}
