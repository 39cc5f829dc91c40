//! Resolves the node's listeners and their advertised addresses, from the flags or else from the
//! configuration file.

use std::str::FromStr;

use clap::Args;

use super::parse_host_and_port;
use super::problems::Problems;
use crate::config::{ConfigFile, NamedListener};
use crate::daemon::{HostPort, Listen, NameTemplate};
use crate::security::listener::Protocol;
use crate::util::lists::repeated;

const DEFAULT_LISTEN: &str = "127.0.0.1:9092";
const MAX_LISTENERS: usize = 16;

#[derive(Args)]
pub struct ListenerArgs {
    /// The address of shard 0, in plaintext. Without a host, it listens on every interface. With port 0, each shard takes a free port [default: 127.0.0.1:9092, without --listener]
    #[arg(long, value_name = "HOST:PORT", env = "RAUDAL_LISTEN", value_parser = parse_host_and_port)]
    listen: Option<HostPort>,
    /// A listener with the protocol PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL, which is also its name unless it has another; may be repeated
    #[arg(
        long,
        value_name = "[NAME:]PROTOCOL://HOST:PORT",
        env = "RAUDAL_LISTENER",
        value_delimiter = ','
    )]
    listener: Vec<Listener>,
    /// The address of shard 0 that the clients of a listener are told; may be repeated. Without a name, it is for the first listener. With TLS, a host such as b{broker}.example.com puts all shards on one port [default: as it listens]
    #[arg(
        long,
        value_name = "[NAME://]HOST[:PORT]",
        env = "RAUDAL_ADVERTISE",
        value_delimiter = ','
    )]
    advertise: Vec<Advertised>,
    /// The distance from one shard's port to the next
    #[arg(long, value_name = "N", env = "RAUDAL_SHARD_PORT_STEP", default_value_t = 100)]
    shard_port_step: u16,
}

/// A listener as `--listener` or the file's `listeners` gives it.
#[derive(Clone)]
struct Listener {
    name: String,
    protocol: Protocol,
    address: HostPort,
}

impl FromStr for Listener {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, address) = text
            .trim()
            .split_once("://")
            .ok_or("expected PROTOCOL://HOST:PORT")?;
        let (name, protocol) = scheme.split_once(':').unwrap_or((scheme, scheme));
        if name.is_empty() || name.len() > 64 {
            return Err("a listener's name has 1 to 64 characters".to_owned());
        }
        Ok(Self {
            name: name.to_ascii_uppercase(),
            protocol: protocol.parse::<Protocol>().map_err(|error| error.to_string())?,
            address: parse_host_and_port(address)?,
        })
    }
}

impl Listener {
    fn plaintext(address: HostPort) -> Self {
        Self {
            name: Protocol::Plaintext.name().to_owned(),
            protocol: Protocol::Plaintext,
            address,
        }
    }

    /// Converts a listener of the configuration file. An error names its line.
    fn from_file(
        NamedListener {
            name,
            protocol,
            address,
        }: &NamedListener,
    ) -> Result<Self, String> {
        let parsed = parse_host_and_port(&address.value).map_err(|reason| address.error_with_name(reason))?;
        Ok(Self {
            name: name.clone(),
            protocol: *protocol,
            address: parsed,
        })
    }
}

/// One value of `--advertise`.
#[derive(Clone)]
struct Advertised {
    /// The listener's name. `None` means the first listener.
    listener_name: Option<String>,
    address: HostPort,
}

impl FromStr for Advertised {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(match text.trim().split_once("://") {
            Some((name, address)) => Self {
                listener_name: Some(name.to_ascii_uppercase()),
                address: address.parse()?,
            },
            None => Self {
                listener_name: None,
                address: text.trim().parse()?,
            },
        })
    }
}

/// A listener with its addresses, and the security protocol that it speaks.
pub struct ResolvedListener {
    pub listen: Listen,
    pub protocol: Protocol,
}

impl ListenerArgs {
    /// Returns the node's listeners for clients, each with its advertised address. One that has a problem is left out.
    pub fn resolve(
        &self,
        file: &ConfigFile,
        is_controller_only: bool,
        problems: &mut Problems,
    ) -> Vec<ResolvedListener> {
        if is_controller_only {
            problems.note(self.check_none_given(file));
            return Vec::new();
        }
        let listeners = self.listeners(file, problems);
        let advertised = self.advertised_addresses(&listeners, file, problems);
        let resolved = listeners
            .into_iter()
            .zip(advertised)
            .map(|(listener, advertise)| {
                let Listener {
                    name,
                    protocol,
                    address,
                } = listener;
                let listen = Listen {
                    name,
                    address,
                    advertise,
                    port_step: self.shard_port_step,
                };
                ResolvedListener { listen, protocol }
            });
        resolved.collect()
    }

    fn check_none_given(&self, file: &ConfigFile) -> Result<(), String> {
        const REASON: &str = "a node that is only a controller serves no clients";
        if self.listen.is_some() || !self.listener.is_empty() {
            return Err(format!("{REASON}, so it takes neither --listen nor --listener"));
        }
        file.listeners()?
            .first()
            .map_or(Ok(()), |NamedListener { name, address, .. }| {
                Err(address.error_with_name(format_args!(
                    "{REASON}; remove {name}, or set process.roles=broker,controller"
                )))
            })
    }

    /// Returns the advertised address of each listener that has one. Any `--advertise` replaces all of the
    /// file's `advertised.listeners`.
    fn advertised_addresses(
        &self,
        listeners: &[Listener],
        file: &ConfigFile,
        problems: &mut Problems,
    ) -> Vec<Option<HostPort>> {
        let mut advertised = vec![None; listeners.len()];
        if listeners.is_empty() {
            return advertised;
        }
        let index_of = |name: &str| listeners.iter().position(|listener| listener.name == name);
        let mut advertise = |index: usize, address: HostPort| {
            let Listener { name, protocol, .. } = &listeners[index];
            if let Some(Err(reason)) =
                NameTemplate::of(&address.host).map(|template| template.check(*protocol))
            {
                return Err(format!(
                    "the listener {name} cannot advertise {address}: {reason}"
                ));
            }
            match advertised[index].replace(address) {
                Some(_) => Err(format!("the listener {name} is advertised twice")),
                None => Ok(()),
            }
        };
        for Advertised {
            listener_name,
            address,
        } in &self.advertise
        {
            let index = match listener_name {
                Some(name) => index_of(name)
                    .ok_or_else(|| format!("--advertise names {name}, and no listener has that name")),
                None => Ok(0),
            };
            problems.note(index.and_then(|index| advertise(index, address.clone())));
        }
        let in_file = if self.advertise.is_empty() {
            problems.note(file.advertised()).unwrap_or_default()
        } else {
            Vec::new()
        };
        for named in in_file {
            // If the node has only one listener, an entry of `advertised.listeners` with another name applies to it
            // too, provided that the two have the same security protocol.
            let fits_only_listener = matches!(listeners, [only] if only.protocol == named.protocol);
            let index = index_of(&named.name).or(fits_only_listener.then_some(0));
            let index = index.ok_or_else(|| format!("no listener is named {}", named.name));
            let Some(Listener { address, .. }) = problems.note(Listener::from_file(&named)) else {
                continue;
            };
            let outcome = index
                .and_then(|index| advertise(index, address))
                .map_err(|reason| {
                    named
                        .address
                        .error_with_name(format_args!("{reason}; change the line, or pass --advertise"))
                });
            problems.note(outcome);
        }
        advertised
    }

    /// Returns the listeners of the flags, or else those of the file, or else the default one.
    fn listeners(&self, file: &ConfigFile, problems: &mut Problems) -> Vec<Listener> {
        let Some(in_file) = problems.note(file.listeners()) else {
            return Vec::new();
        };
        let flagged = self.listen.clone().map(Listener::plaintext);
        let mut listeners: Vec<_> = flagged.into_iter().chain(self.listener.iter().cloned()).collect();
        let is_from_file = listeners.is_empty() && !in_file.is_empty();
        if is_from_file {
            listeners = in_file
                .iter()
                .filter_map(|named| problems.note(Listener::from_file(named)))
                .collect();
        } else if listeners.is_empty() {
            listeners.extend(parse_host_and_port(DEFAULT_LISTEN).map(Listener::plaintext));
        }
        let has_only_listen_flag = !is_from_file && self.listener.is_empty();
        if has_only_listen_flag
            && let Some(secure) = in_file
                .iter()
                .find(|listener| listener.protocol != Protocol::Plaintext)
        {
            problems.add(
                secure
                    .address
                    .error_with_name("--listen would replace TLS or SASL with plaintext; use --listener"),
            );
        }
        let problem = match repeated(listeners.iter().map(|listener| &listener.name)).first() {
            Some(name) => {
                format!("two listeners are named {name}; give one another name, or pass --listener")
            }
            None if listeners.len() > MAX_LISTENERS => {
                format!("a node has at most {MAX_LISTENERS} listeners")
            }
            None => return listeners,
        };
        problems.add(if is_from_file {
            in_file[0].address.error_with_name(problem)
        } else {
            problem
        });
        listeners
    }
}
