//! How the two ends of a scenario keep in step, even when one of them fails.

use std::net::SocketAddr;

use rdma_examples::{Channel, Result};

use crate::Script;
use crate::site::Site;

/// What an end saw, or the promise that was broken.
pub type Outcome = std::result::Result<String, String>;

// The first byte of each message.
const STEP: u8 = 0;
const SAW: u8 = 1;
const FAILED: u8 = 2;

pub const OTHER_END_STOPPED: &str = "the other end stopped";

pub struct Talk<'a> {
    channel: &'a mut Channel,
    pub is_server: bool,
    theirs: Option<Outcome>,
}

pub fn printable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace(char::is_control, " ")
}

impl<'a> Talk<'a> {
    /// Plays one end, and gives the client's outcome and the server's.
    pub fn play(
        script: Script,
        site: &Site,
        channel: &'a mut Channel,
        is_server: bool,
    ) -> Result<[Outcome; 2]> {
        let mut talk = Self { channel, is_server, theirs: None };
        let ours = script(site, &mut talk).map_err(|error| error.to_string());
        let (Ok(text) | Err(text)) = &ours;
        talk.channel
            .send(&[&[if ours.is_ok() { SAW } else { FAILED }], text.as_bytes()].concat())?;
        loop {
            if let Some(theirs) = talk.theirs {
                return Ok(if is_server { [theirs, ours] } else { [ours, theirs] });
            }
            talk.listen()?;
        }
    }

    /// The other end's next step, or `None` if it has ended.
    fn listen(&mut self) -> Result<Option<Vec<u8>>> {
        match self.channel.receive()?.split_first() {
            Some((&STEP, bytes)) => return Ok(Some(bytes.to_vec())),
            Some((&SAW, text)) => self.theirs = Some(Ok(printable(text))),
            Some((&FAILED, text)) => self.theirs = Some(Err(printable(text))),
            _ => return Err("the other end is not a selftest".into()),
        }
        Ok(None)
    }

    /// Gives the other end `ours`, and waits for its own.
    pub fn swap(&mut self, ours: &[u8]) -> Result<Vec<u8>> {
        self.tell(ours)?;
        self.hear()
    }

    pub fn tell(&mut self, ours: &[u8]) -> Result {
        Ok(self.channel.send(&[&[STEP], ours].concat())?)
    }

    /// Whether [`hear`](Self::hear) would not wait.
    pub fn has_news(&self) -> Result<bool> {
        Ok(self.theirs.is_some() || self.channel.has_news()?)
    }

    pub fn hear(&mut self) -> Result<Vec<u8>> {
        let step = if self.theirs.is_some() { None } else { self.listen()? };
        Ok(step.ok_or(OTHER_END_STOPPED)?)
    }

    /// This end's address on the side channel, and the other's.
    pub fn addresses(&self) -> Result<(SocketAddr, SocketAddr)> {
        self.channel.addresses()
    }
}
