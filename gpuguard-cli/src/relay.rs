//! Passing bytes on as they come.

use std::io::{Read, Write};

/// Not `io::copy`, whose splice(2) locks a pipe against its reader while it waits on the socket.
pub fn pump(mut from: impl Read, mut to: impl Write) -> std::io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    loop {
        match from.read(&mut buffer)? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).and_then(|()| to.flush())?,
        }
    }
}
