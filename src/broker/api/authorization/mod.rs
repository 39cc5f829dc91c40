//! Which ACLs each API needs, as in Kafka. An API without a rule does not compile.

mod cluster;
mod groups;
mod topics;
mod transactions;

use crate::broker::session::Rights;
use crate::protocol::wire::{ErrorCode, Request};

/// What a refusal says where a reply has room for words.
const DENIED: &str = "Authorization failed.";

/// Runs around an API for a client to whom ACLs apply.
pub trait Rule: Request {
    /// Takes out of the request what the client may not ask for, and gives the reply to that part. An
    /// error is the reply to the whole.
    fn screen(&mut self, rights: &Rights<'_>, version: i16) -> Screened<Self>;

    /// Adds what `screen` refused, and takes out what the client may not see.
    fn finish(_response: &mut Self::Response, _refused: Self::Response, _rights: &Rights<'_>) {}
}

type Screened<R> = Result<<R as Request>::Response, <R as Request>::Response>;

/// The whole request passes, or none of it.
fn all_or_nothing<T: Default>(
    verdict: Result<(), ErrorCode>,
    refuse: impl FnOnce(ErrorCode) -> T,
) -> Result<T, T> {
    verdict.map(|()| T::default()).map_err(refuse)
}

/// Removes the items that `check` refuses, and gives the answer to each.
fn sift<T, A>(
    items: &mut Vec<T>,
    check: impl Fn(&T) -> Result<(), ErrorCode>,
    refuse: impl Fn(T, ErrorCode) -> A,
) -> Vec<A> {
    let mut refused = Vec::new();
    for item in std::mem::take(items) {
        match check(&item) {
            Ok(()) => items.push(item),
            Err(code) => refused.push(refuse(item, code)),
        }
    }
    refused
}

/// A rule for an API whose every item is checked and answered by itself.
macro_rules! each {
    ($request:ty: $items:ident => $answers:ident, |$rights:ident, $item:ident| $check:expr, |$code:ident| $refuse:expr) => {
        impl $crate::broker::api::authorization::Rule for $request {
            fn screen(
                &mut self,
                $rights: &Rights<'_>,
                _: i16,
            ) -> $crate::broker::api::authorization::Screened<Self> {
                let mut refused = Self::Response::default();
                refused.$answers = $crate::broker::api::authorization::sift(
                    &mut self.$items,
                    |$item| $check,
                    |$item, $code| $refuse,
                );
                Ok(refused)
            }

            fn finish(response: &mut Self::Response, refused: Self::Response, _: &Rights<'_>) {
                response.$answers.extend(refused.$answers);
            }
        }
    };
}
use each;

/// A rule for an API that passes whole or not at all, and whose reply has one error code.
macro_rules! whole {
    ($($request:ty),*: |$rights:ident, $asked:pat_param| $check:expr) => {$(
        impl $crate::broker::api::authorization::Rule for $request {
            fn screen(&mut self, $rights: &Rights<'_>, _: i16) -> $crate::broker::api::authorization::Screened<Self> {
                let $asked = &*self;
                let mut refused = Self::Response::default();
                let verdict: Result<(), ErrorCode> = $check;
                let Err(code) = verdict else { return Ok(refused) };
                refused.error_code = code;
                Err(refused)
            }
        }
    )*};
}
use whole;

/// For the APIs that anyone may call, and those that check for themselves as they go.
macro_rules! unscreened {
    ($($request:ty),*) => {$(
        impl $crate::broker::api::authorization::Rule for $request {
            fn screen(&mut self, _: &Rights<'_>, _: i16) -> $crate::broker::api::authorization::Screened<Self> {
                Ok(Default::default())
            }
        }
    )*};
}
use unscreened;
