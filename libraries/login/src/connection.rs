//! The two ends of an ssh connection.

use std::net::{IpAddr, SocketAddr};

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Connection {
    pub from: SocketAddr,
    pub to: SocketAddr,
}

impl Connection {
    pub const VARIABLE: &str = "SSH_CONNECTION";

    /// Reads sshd's `ADDRESS PORT ADDRESS PORT`, in which an IPv6 address may name its interface.
    pub fn parse(text: &str) -> Option<Self> {
        let mut words = text.split(' ');
        let mut end = || {
            let address: IpAddr = words.next()?.split('%').next()?.parse().ok()?;
            Some(SocketAddr::new(address, words.next()?.parse().ok()?))
        };
        Some(Self { from: end()?, to: end()? })
    }

    pub fn is_local(self) -> bool {
        self.from.ip().is_loopback() || self.from.ip() == self.to.ip()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn only_addresses_and_ports_are_read(from: (IpAddr, u16), to: (IpAddr, u16), odd in "[-$a-z]{1,4}") {
            let text = format!("{} {} {} {}", from.0, from.1, to.0, to.1);
            prop_assert_eq!(Connection::parse(&text), Some(Connection { from: from.into(), to: to.into() }));
            prop_assert_eq!(Connection::parse(&format!("-{odd}{text}")), None);
        }
    }
}
