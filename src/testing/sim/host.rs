//! A simulated machine, which runs one process and has one directory.

use std::path::PathBuf;

use super::file_system::{Directory, Node};
use super::world;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Host(pub u16);

impl Host {
    /// Where the test itself and its clients run.
    pub const TEST: Self = Self(0);

    pub fn name(self) -> String {
        format!("host-{}", self.0)
    }

    pub fn named(name: &str) -> Option<Self> {
        name.strip_prefix("host-")?.parse().ok().map(Self)
    }

    pub fn dir(self) -> PathBuf {
        format!("/{}", self.name()).into()
    }

    pub fn has_faulty_disk(self) -> bool {
        world(|world| world.faulty_host == self)
    }

    pub fn has_been_harmed(self) -> bool {
        world(|world| world.harmed_hosts.contains(&self))
    }

    /// Gives it an empty directory, in place of any that it has.
    pub fn wipe(self) {
        world(|world| world.files.create(&self.dir(), Node::Directory(Directory::default()))).unwrap();
    }

    /// Kills its process without a word to its peers, and loses some of what it has not synced.
    pub fn cut_power(self) {
        world(|world| {
            world.network.power_off(self);
            world.files.cut_power_under(&self.dir(), &mut world.random);
        });
        self.kill();
    }

    pub fn restore_power(self) {
        world(|world| {
            world.network.power_on(self);
            world.retransmit();
        });
    }
}
