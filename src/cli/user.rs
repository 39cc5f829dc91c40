//! `raudal user`: its subcommands, and the implementation of those that list users and set or delete their
//! passwords.

use std::path::PathBuf;

use bytes::Bytes;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, Subcommand, value_parser};
use ring::rand::SystemRandom;
use serde_json::{Value, json};

use super::stdout::{Stdout, print};
use super::text::{joined, write_line, write_table};
use super::{ClientArgs, CommandResult, password, quota};
use crate::client::Cluster;
use crate::protocol::wire::{
    AlterUserScramCredentialsRequest, CredentialDeletion, CredentialInfo, CredentialUpsertion, DescribedUser,
    Secret,
};
use crate::security::sasl::scram::{ITERATIONS, Mechanism};

#[derive(Args)]
pub struct UserArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List the users that have a password
    List,
    /// Create a new user
    Create(SetArgs),
    /// Give a user a new password, and create the user if needed
    Set(SetArgs),
    /// Delete a user's password. Its ACLs and quotas stay
    Delete {
        name: String,
        /// Succeed if there is no such user
        #[arg(long)]
        if_exists: bool,
    },
    /// The same as `raudal quota`
    #[command(subcommand)]
    Quota(quota::Action),
}

#[derive(Args)]
struct SetArgs {
    name: String,
    /// A file that holds the new password. Without it, standard input is read, or a terminal is asked
    #[arg(long, value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Store the password for this mechanism alone, not for both
    #[arg(long, ignore_case = true, value_parser = mechanisms())]
    mechanism: Option<Mechanism>,
    /// How often the password is hashed
    #[arg(long, value_name = "N", default_value_t = *ITERATIONS.start(), value_parser = iterations())]
    iterations: u32,
}

fn mechanisms() -> impl TypedValueParser<Value = Mechanism> {
    PossibleValuesParser::new(Mechanism::ALL.iter().map(|mechanism| mechanism.name()))
        .try_map(|name| Mechanism::from_name(&name.to_ascii_uppercase()).ok_or("no such mechanism"))
}

fn iterations() -> impl TypedValueParser<Value = u32> {
    value_parser!(u32).range(i64::from(*ITERATIONS.start())..=i64::from(*ITERATIONS.end()))
}

pub fn run(UserArgs { action, client }: UserArgs) -> CommandResult {
    let cluster = &mut client.connect()?;
    let json = client.json;
    print(|out| match action {
        Action::List => list(cluster, json, out),
        Action::Create(args) => set(cluster, &args, false, json, out),
        Action::Set(args) => set(cluster, &args, true, json, out),
        Action::Delete { name, if_exists } => delete(cluster, &name, if_exists, json, out),
        Action::Quota(action) => quota::run_action(cluster, action, json, out),
    })
}

fn list(cluster: &mut Cluster, json: bool, out: &mut Stdout) -> CommandResult {
    let users = cluster.list_users()?.into_iter();
    let name =
        |info: &CredentialInfo| Mechanism::from_code(info.mechanism).map_or("UNKNOWN", Mechanism::name);
    if json {
        let credential =
            |info: &CredentialInfo| json!({ "mechanism": name(info), "iterations": info.iterations });
        let entry = |user: DescribedUser| {
            let credentials: Value = user.credential_infos.iter().map(credential).collect();
            json!({ "user": user.user, "credentials": credentials })
        };
        write_line(users.map(entry).collect::<Value>(), out)?;
    } else {
        let rows = users.map(
            |DescribedUser {
                 user,
                 credential_infos: infos,
                 ..
             }| {
                [
                    user,
                    joined(infos.iter().map(name), ","),
                    joined(infos.iter().map(|info| info.iterations), ","),
                ]
            },
        );
        write_table(["USER", "MECHANISMS", "ITERATIONS"], rows, out)?;
    }
    Ok(())
}

/// Returns a deletion for each credential that the user has. The list is empty if there is no such user.
fn credential_deletions(cluster: &mut Cluster, name: &str) -> crate::client::Result<Vec<CredentialDeletion>> {
    let infos = cluster
        .list_users()?
        .into_iter()
        .filter(|user| user.user == name)
        .flat_map(|user| user.credential_infos);
    Ok(infos
        .map(|info| CredentialDeletion {
            name: name.to_owned(),
            mechanism: info.mechanism,
        })
        .collect())
}

/// Stores a password for a user. An existing user is an error unless `may_replace` is set.
fn set(
    cluster: &mut Cluster,
    args: &SetArgs,
    may_replace: bool,
    json: bool,
    out: &mut Stdout,
) -> CommandResult {
    let name = &args.name;
    let mut deletions = credential_deletions(cluster, name)?;
    let is_new = deletions.is_empty();
    if !is_new && !may_replace {
        return Err(format!("user {name} exists; `raudal user set` changes its password").into());
    }
    let password = password::read(args.password_file.as_deref(), name)?;
    let mechanisms = args
        .mechanism
        .as_ref()
        .map_or(Mechanism::ALL, std::slice::from_ref);
    let mut upsertions = Vec::new();
    for &mechanism in mechanisms {
        upsertions.push(new_credential(args, mechanism, &password)?);
    }
    // Delete the credentials that are not replaced. Otherwise the old password would still work with the other
    // mechanism.
    deletions.retain(|old| upsertions.iter().all(|new| new.mechanism != old.mechanism));
    let request = AlterUserScramCredentialsRequest {
        deletions,
        upsertions,
    };
    cluster.alter_user(&request, &format!("set the password of user {name}"))?;
    let line = match (json, is_new) {
        (true, _) => {
            let mechanisms: Vec<_> = mechanisms.iter().map(|mechanism| mechanism.name()).collect();
            json!({ "user": name, "created": is_new, "mechanisms": mechanisms }).to_string()
        }
        (false, true) => format!("Created user {name}."),
        (false, false) => format!("Changed the password of user {name}."),
    };
    Ok(write_line(line, out)?)
}

/// Hashes `password` with a new random salt. The broker gets only the hash, never the password.
fn new_credential(
    args: &SetArgs,
    mechanism: Mechanism,
    password: &str,
) -> Result<CredentialUpsertion, String> {
    let salt: [u8; 32] = ring::rand::generate(&SystemRandom::new())
        .map_err(|_| "the system gives no random bytes")?
        .expose();
    Ok(CredentialUpsertion {
        name: args.name.clone(),
        mechanism: mechanism.code(),
        iterations: args.iterations as i32,
        salt: Bytes::from(salt.to_vec()),
        salted_password: Secret(mechanism.salted_password(password.as_bytes(), &salt, args.iterations)),
    })
}

fn delete(cluster: &mut Cluster, name: &str, if_exists: bool, json: bool, out: &mut Stdout) -> CommandResult {
    let deletions = credential_deletions(cluster, name)?;
    let exists = !deletions.is_empty();
    if exists {
        let request = AlterUserScramCredentialsRequest {
            deletions,
            upsertions: vec![],
        };
        cluster.alter_user(&request, &format!("delete user {name}"))?;
    } else if !if_exists {
        return Err(format!("there is no user {name}").into());
    }
    let line = match (json, exists) {
        (true, _) => json!({ "user": name, "deleted": exists }).to_string(),
        (false, true) => format!("Deleted user {name}."),
        (false, false) => format!("There is no user {name}."),
    };
    Ok(write_line(line, out)?)
}
