//! `raudal acl`: lists, adds and removes ACLs.

mod flags;

use std::collections::BTreeSet;

use clap::{Args, Subcommand};
use serde_json::Value;

use self::flags::{Grants, Scope};
use super::stdout::{Stdout, print};
use super::text::{joined, write_line, write_table};
use super::{ClientArgs, CommandResult};
use crate::client::{self, Cluster};
use crate::protocol::wire::AclFilter;
use crate::security::acl::{ANY, Acl, Hosts, MATCH, PatternType};
use crate::util::words::count;

#[derive(Args)]
pub struct AclArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Subcommand)]
enum Action {
    /// List all ACLs, or those of some principals, or those that cover some resources
    List(Scope),
    /// Allow or deny operations on resources
    Add(Grants),
    /// Remove what `add` adds with the same arguments
    Remove(RemoveArgs),
}

#[derive(Args)]
struct RemoveArgs {
    #[command(flatten)]
    grants: Grants,
    /// Remove every ACL of the given principals, on the given resources, or both
    #[arg(long, conflicts_with_all = ["operation", "producer", "consumer", "deny", "host"])]
    all: bool,
    /// Print what would be removed, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Succeed if there is nothing to remove
    #[arg(long)]
    if_exists: bool,
}

pub fn run(AclArgs { action, client }: AclArgs) -> CommandResult {
    print(|out| match action {
        Action::List(scope) => {
            let acls = find(&mut client.connect()?, &scope.filters(MATCH))?;
            write_acls(&acls, client.json, out)
        }
        Action::Add(grants) => add(&client, grants.acls()?, out),
        Action::Remove(args) => remove(&client, &args, out),
    })
}

/// Returns the ACLs that match any of the filters.
fn find(cluster: &mut Cluster, filters: &[AclFilter]) -> client::Result<BTreeSet<Acl>> {
    let mut acls = BTreeSet::new();
    for filter in filters {
        acls.extend(cluster.list_acls(filter)?);
    }
    Ok(acls)
}

fn add(client: &ClientArgs, acls: Vec<Acl>, out: &mut Stdout) -> CommandResult {
    // Check every ACL before adding any, so that a mistake changes nothing. A DENY that can never match is
    // dangerous, because the operator believes that it protects something.
    for acl in &acls {
        acl.check().map_err(|error| error.reason)?;
        if Hosts::parse(&acl.host).is_none() {
            return Err(format!(
                "--host takes an IP address, a CIDR range or *, not '{}'",
                acl.host
            )
            .into());
        }
        if acl.pattern_type == PatternType::Prefixed && acl.name.ends_with('*') {
            return Err(format!("a prefix is plain text: leave the * out of '{}'", acl.name).into());
        }
    }
    let results = client.connect()?.create_acls(&acls)?;
    let results = results
        .into_iter()
        .zip(acls)
        .map(|(result, acl)| result.map(|()| acl));
    report("Added", results.collect(), client.json, out)
}

fn remove(client: &ClientArgs, args: &RemoveArgs, out: &mut Stdout) -> CommandResult {
    let scope = &args.grants.scope;
    let filters = match args.all {
        true if scope.is_everything() => return Err("--all needs a --principal or a resource".into()),
        true => scope.filters(PatternType::Literal.code()),
        false => args.grants.acls()?.iter().map(exact_filter).collect(),
    };
    let cluster = &mut client.connect()?;
    let (verb, results): (_, Vec<_>) = match args.dry_run {
        true => (
            "Would remove",
            find(cluster, &filters)?.into_iter().map(Ok).collect(),
        ),
        false => ("Removed", cluster.delete_acls(filters)?),
    };
    if results.is_empty() && !args.if_exists {
        return Err("there is no such ACL; `raudal acl list` shows those that there are".into());
    }
    report(verb, results, client.json, out)
}

/// The filter that matches every ACL.
const EVERY_ACL: AclFilter = AclFilter {
    resource_type_filter: ANY,
    resource_name_filter: None,
    pattern_type_filter: ANY,
    principal_filter: None,
    host_filter: None,
    operation: ANY,
    permission_type: ANY,
};

/// Returns the filter that matches only `acl`.
fn exact_filter(acl: &Acl) -> AclFilter {
    AclFilter {
        resource_type_filter: acl.resource_type.code(),
        resource_name_filter: Some(acl.name.clone()),
        pattern_type_filter: acl.pattern_type.code(),
        principal_filter: Some(acl.principal.clone()),
        host_filter: Some(acl.host.clone()),
        operation: acl.operation.code(),
        permission_type: acl.permission.code(),
    }
}

/// Prints the ACLs that were changed, and then fails if the broker refused any other change.
fn report(verb: &str, results: Vec<client::Result<Acl>>, json: bool, out: &mut Stdout) -> CommandResult {
    let mut changed = BTreeSet::new();
    let mut failures = BTreeSet::new();
    for result in results {
        match result {
            Ok(acl) => changed.insert(acl),
            Err(error) => failures.insert(error.to_string()),
        };
    }
    if failures.is_empty() {
        return write_changed(verb, &changed, json, out);
    }
    if !changed.is_empty() {
        // The broker's errors matter more than a failure to print.
        let _ = write_changed(verb, &changed, json, out);
    }
    Err(joined(failures, "; ").into())
}

fn write_changed(verb: &str, changed: &BTreeSet<Acl>, json: bool, out: &mut Stdout) -> CommandResult {
    if !json {
        write_line(format!("{verb} {}.", count(changed.len(), "ACL")), out)?;
    }
    if json || !changed.is_empty() {
        write_acls(changed, json, out)
    } else {
        Ok(())
    }
}

fn write_acls(acls: &BTreeSet<Acl>, json: bool, out: &mut Stdout) -> CommandResult {
    const KEYS: [&str; 7] = [
        "resource_type",
        "name",
        "pattern_type",
        "principal",
        "host",
        "operation",
        "permission",
    ];
    let rows = acls.iter().map(|acl| {
        let Acl {
            resource_type,
            pattern_type,
            name,
            principal,
            host,
            operation,
            permission,
        } = acl;
        [
            resource_type.name(),
            name,
            pattern_type.name(),
            principal,
            host,
            operation.name(),
            permission.name(),
        ]
        .map(String::from)
    });
    if json {
        write_line(
            rows.map(|row| KEYS.into_iter().zip(row).collect::<Value>())
                .collect::<Value>(),
            out,
        )?;
    } else {
        write_table(
            [
                "RESOURCE",
                "NAME",
                "PATTERN",
                "PRINCIPAL",
                "HOST",
                "OPERATION",
                "PERMISSION",
            ],
            rows,
            out,
        )?;
    }
    Ok(())
}
