//! Says which ACLs each API needs, as in Kafka, and enforces them around the API's handler.
//!
//! Every API in the dispatch table must implement [`Authorize`], so one cannot be added without deciding its ACLs.
//! Produce, Fetch and ShareFetch are not dispatched through that table, and check each topic as they look it up.

mod cluster;
mod groups;
mod share_groups;
mod topics;
mod transactions;

use crate::broker::session::{
    Authorizer, CloseReason, RequestContext, RequestFrame, ResponseQueue, decode_request,
};
use crate::broker::state::Shard;
use crate::protocol::wire::{ApiError, ErrorCode, Request, RequestHeader};
use crate::runtime::env::Env;

/// The error message for a denial, in the responses that have a field for one.
const DENIED: &str = "Authorization failed.";

/// The authorization of one API. Its methods are called only for a client that is subject to ACLs.
pub(super) trait Authorize: Request {
    /// Removes from the request whatever the client may not ask for, so that the handler never sees it.
    fn filter_request(&mut self, authorizer: &Authorizer<'_>, version: i16) -> Filtered<Self>;

    /// Completes the handler's response: adds the errors in `denied`, which [`Self::filter_request`] returned, and
    /// removes whatever the client may not see.
    fn filter_response(
        _response: &mut Self::Response,
        _denied: Self::Response,
        _authorizer: &Authorizer<'_>,
    ) {
    }
}

/// The result of filtering a request. `Ok` holds the errors for the removed parts, if any, and the handler runs on the
/// rest. `Err` holds the complete response, and the handler does not run.
type Filtered<R> = Result<<R as Request>::Response, <R as Request>::Response>;

/// Decodes a request, runs `handler` on the parts that the client's ACLs allow, and queues the response.
pub(super) async fn handle_authorized<E: Env, R: Authorize>(
    shard: &Shard<E>,
    frame: RequestFrame<'_>,
    response_queue: &mut ResponseQueue<'_, E>,
    handler: impl AsyncFnOnce(&Shard<E>, R, &RequestContext<'_, E>) -> Result<R::Response, CloseReason>,
) -> Result<(), CloseReason> {
    let header = frame.header;
    let client = response_queue.client;
    let mut request = R::default();
    decode_request(shard, client, header, &frame.bytes, &mut request).await?;
    let client_id = RequestHeader::client_id(&frame.bytes)?.into_owned();
    drop(frame);

    let authorizer = Authorizer::new(shard, client);
    let listener = client.listener(shard);
    let context = RequestContext {
        shard,
        api_name: R::NAME,
        version: header.version,
        client_id: &client_id,
        client,
        listener,
        authorizer,
    };
    context.log_request();
    let filtered = authorizer
        .is_subject_to_acls()
        .then(|| request.filter_request(&authorizer, header.version));
    let mut response = match filtered.transpose() {
        Ok(denied) => {
            let mut response = handler(shard, request, &context).await?;
            if let Some(denied) = denied {
                R::filter_response(&mut response, denied, &authorizer);
            }
            response
        }
        Err(response) => response,
    };
    if let Some(throttle_time_ms) = R::throttle_time_ms(&mut response) {
        client.charge_request_time(shard);
        *throttle_time_ms = client.throttle.time_ms();
    }
    response_queue.push::<R>(&response, header);
    Ok(())
}

/// Fails unless the node enforces ACLs. The ACL APIs call this, because ACLs that could be stored and listed without
/// being enforced would give a false sense of protection.
pub(super) fn check_acls_enabled<E: Env>(shard: &Shard<E>) -> Result<(), ApiError> {
    if shard.config.security.has_acls {
        Ok(())
    } else {
        Err(ErrorCode::SECURITY_DISABLED.because("this node enforces no ACLs; start it with --acls"))
    }
}

/// Lets the whole request through if `verdict` is `Ok`, and otherwise answers it with the response that `deny` builds.
fn all_or_nothing<T: Default>(
    verdict: Result<(), ErrorCode>,
    deny: impl FnOnce(ErrorCode) -> T,
) -> Result<T, T> {
    verdict.map(|()| T::default()).map_err(deny)
}

/// Removes the items for which `check` fails, and returns the response entry that `deny` builds for each of them.
fn remove_denied<T, A>(
    items: &mut Vec<T>,
    check: impl Fn(&T) -> Result<(), ErrorCode>,
    deny: impl Fn(T, ErrorCode) -> A,
) -> Vec<A> {
    let mut denied = Vec::new();
    for item in std::mem::take(items) {
        match check(&item) {
            Ok(()) => items.push(item),
            Err(code) => denied.push(deny(item, code)),
        }
    }
    denied
}

/// Implements [`Authorize`] for an API whose request is a list of items that are each allowed or denied separately.
///
/// The arguments are the request type, its list, the response's list, the check of one item, and the response entry for
/// a denied item. The last of these can also use the item, under the name that the check gave it.
macro_rules! authorize_each_item {
    (
        $request:ty: $items:ident => $results:ident,
        |$authorizer:ident, $item:ident| $check:expr,
        |$code:ident| $deny:expr
    ) => {
        impl $crate::broker::api::authorization::Authorize for $request {
            fn filter_request(
                &mut self,
                $authorizer: &Authorizer<'_>,
                _: i16,
            ) -> $crate::broker::api::authorization::Filtered<Self> {
                let mut denied = Self::Response::default();
                denied.$results = $crate::broker::api::authorization::remove_denied(
                    &mut self.$items,
                    |$item| $check,
                    |$item, $code| $deny,
                );
                Ok(denied)
            }

            fn filter_response(response: &mut Self::Response, denied: Self::Response, _: &Authorizer<'_>) {
                response.$results.extend(denied.$results);
            }
        }
    };
}
use authorize_each_item;

/// Implements [`Authorize`] for APIs that are allowed or denied as a whole, and whose response has one error code.
macro_rules! authorize_whole_request {
    ($($request:ty),*: |$authorizer:ident, $binding:pat_param| $check:expr) => {$(
        impl $crate::broker::api::authorization::Authorize for $request {
            fn filter_request(
                &mut self,
                $authorizer: &Authorizer<'_>,
                _: i16,
            ) -> $crate::broker::api::authorization::Filtered<Self> {
                let $binding = &*self;
                let mut response = Self::Response::default();
                let verdict: Result<(), ErrorCode> = $check;
                let Err(code) = verdict else { return Ok(response) };
                response.error_code = code;
                Err(response)
            }
        }
    )*};
}
use authorize_whole_request;

/// Implements [`Authorize`] without any check, for APIs that anyone may call or whose handlers check the ACLs
/// themselves.
macro_rules! pass_unfiltered {
    ($($request:ty),*) => {$(
        impl $crate::broker::api::authorization::Authorize for $request {
            fn filter_request(&mut self, _: &Authorizer<'_>, _: i16) -> $crate::broker::api::authorization::Filtered<Self> {
                Ok(Default::default())
            }
        }
    )*};
}
use pass_unfiltered;
