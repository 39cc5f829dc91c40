//! What the group and transaction coordinators must provide to be hosted.

use std::sync::Arc;
use std::time::Instant;

use super::Host;
use super::coordinator_log::Stored;
use crate::config::Settings;
use crate::coordinator::group::Sweep;
use crate::coordinator::transaction::Producer;
use crate::metadata::Image;
use crate::protocol::wire::DecodeError;
use crate::runtime::env::Env;

/// What a turn is made from.
pub struct Scene<'a> {
    pub clock: (Instant, i64),
    pub image: &'a Arc<Image>,
    pub settings: &'a Settings,
    pub random: &'a mut dyn FnMut() -> u64,
    pub used_bytes: usize,
    /// Whose transaction the records are written in.
    pub producer: Option<Producer>,
}

/// A coordinator's state machine, as its host sees it.
pub trait Machine: Default + 'static {
    const TOPIC: &'static str;
    type Turn<'a>;
    type Record: Send + 'static;
    /// What a turn leaves to be done, besides storing its records, and what the host keeps for that.
    type Notice;
    type Desk: Default;

    fn turn(scene: Scene<'_>) -> Self::Turn<'_>;
    fn effects(turn: Self::Turn<'_>) -> (Vec<Self::Record>, Vec<Self::Notice>);
    fn act_on<E: Env>(notice: Self::Notice, host: &Host<Self, E>);
    fn clear(_desk: &Self::Desk) {}

    /// Appends the key and the value, and says whether there is a value.
    fn encode(record: &Self::Record, key: &mut Vec<u8>, value: &mut Vec<u8>) -> bool;
    fn decode(key: &[u8], value: Option<&[u8]>) -> Result<Option<Self::Record>, DecodeError>;
    fn load(&mut self, stored: Stored<Self::Record>, turn: &mut Self::Turn<'_>);

    fn bytes(&self) -> usize;
    fn next_deadline(&self) -> Option<Instant>;
    fn tick(&mut self, turn: &mut Self::Turn<'_>) -> bool;
    fn expiry_pause_ms(settings: &Settings) -> u64;
    fn sweep(&mut self, sweep: Sweep, after: Option<&str>, turn: &mut Self::Turn<'_>) -> Option<Arc<str>>;
}
