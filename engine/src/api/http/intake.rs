//! Receives a request's body and prepares it, within the server's memory and without holding up lighter requests.

use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::blocks::Blocks;
use super::budget::{Budget, Lease, busy};
use super::client::{Client, Phase};
use super::estimate::{BodyShape, Estimate};
use super::{EngineCell, Loaded, aside, grammar_size, json};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, Result};
use crate::api::shedding::shed;
use crate::session::Engine;

// The bound on all requests is 512 MiB: these two budgets, 64 MiB for connections, and 32 MiB for the allocator's slack.
/// The budget for bodies, from their first byte until they are prepared.
const BODIES_BYTES: usize = 96 << 20;
/// The budget for preparation, jobs and replies. It is apart, so that bodies cannot fill the room that they need to move on.
const WORK_BYTES: usize = 320 << 20;

/// As it comes, and once its oldest images are shed.
const LARGEST_BODY_BYTES: usize = 64 << 20;
const LARGEST_PARSED_BYTES: usize = 16 << 20;
/// The most of the work's budget that preparing one request may take.
pub const HEAVIEST_BYTES: usize = 256 << 20;
/// Each byte of a body buys this much time beyond the client timeout: 1 kB/s is fast enough for any length.
const TIME_PER_BYTE: Duration = Duration::from_millis(1);

/// The heaviest estimate in each lane, and how many requests it prepares at once.
const LANES: [(usize, usize); 3] = [(8 << 20, 2), (64 << 20, 1), (usize::MAX, 1)];

pub struct Intake {
    timeout: Duration,
    /// One permit for each open request that has a body.
    places: Arc<Semaphore>,
    bodies: Arc<Budget>,
    work: Arc<Budget>,
    /// [`LANES`], by whether a request has a grammar to compile and images to decode. It waits only for those of its own lane.
    lanes: [[Arc<Semaphore>; LANES.len()]; 4],
}

impl Intake {
    /// Requests with a body get all but an eighth of the `connections`, so that `/health` finds one.
    pub fn new(timeout: Duration, connections: usize) -> Self {
        Self {
            timeout,
            places: Arc::new(Semaphore::new(connections - connections / 8)),
            bodies: Budget::new(BODIES_BYTES, timeout),
            work: Budget::new(WORK_BYTES, timeout),
            lanes: [(); 4].map(|()| LANES.map(|(_, width)| Arc::new(Semaphore::new(width)))),
        }
    }

    /// The bytes that requests hold, by their estimates.
    pub fn lent(&self) -> usize {
        self.bodies.lent() + self.work.lent()
    }

    async fn receive(&self, body: Body, client: &Client, lease: &Lease) -> Result<Blocks> {
        let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
        let (mut pieces, mut blocks, started) = (body.into_data_stream(), Blocks::default(), Instant::now());
        while blocks.len().max(declared) <= LARGEST_BODY_BYTES {
            let earned = (self.timeout + TIME_PER_BYTE * blocks.len() as u32).saturating_sub(started.elapsed());
            match tokio::time::timeout(earned.min(self.timeout), pieces.next()).await {
                Ok(Some(Ok(piece))) => {
                    lease.admit(piece.len(), Instant::now()).await?;
                    blocks.extend(&piece);
                }
                Ok(Some(Err(_))) => return Err(ApiError::new(StatusCode::BAD_REQUEST, "the body was cut off")),
                Ok(None) => {
                    client.enter(Phase::Reply);
                    return Ok(blocks);
                }
                Err(_) => {
                    let message = "the body came too slowly: see --client-timeout";
                    return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
                }
            }
        }
        Err(too_large())
    }
}

/// It has the words on which agents shorten their history.
fn too_large() -> ApiError {
    let [text, all] = [LARGEST_PARSED_BYTES, LARGEST_BODY_BYTES].map(|bytes| bytes >> 20);
    let message = format!("prompt is too long: the body is over the limit of {text} MiB, or of {all} MiB with images");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("context_length_exceeded")
}

/// A request whose body is in memory.
pub struct Upload {
    engine: Arc<Engine>,
    intake: Arc<Intake>,
    client: Arc<Client>,
    body: Arc<(Blocks, Arc<Lease>)>,
    place: OwnedSemaphorePermit,
    received: Instant,
}

/// What a route prepares its request from.
pub struct Parsed {
    pub fields: Fields,
    pub engine: Arc<Engine>,
    pub share: Share,
}

/// What an open request holds of the server.
pub struct Share {
    /// The request's memory, which at first covers its preparation.
    pub lease: Arc<Lease>,
    /// See [`Estimate::kept`].
    pub kept: usize,
    _place: OwnedSemaphorePermit,
}

impl FromRequest<EngineCell> for Upload {
    type Rejection = ApiError;

    async fn from_request(request: Request, cell: &EngineCell) -> Result<Self> {
        let (mut head, body) = request.into_parts();
        let Loaded(engine) = Loaded::from_request_parts(&mut head, cell).await?;
        let client: Arc<Client> = head.extensions.remove().expect("every connection has a client");
        let intake: Arc<Intake> = head.extensions.remove().expect("the router has an intake");
        drop(head);
        let (lease, refused) = (intake.bodies.lease(client.clone()), pin!(client.upload_refused.notified()));
        client.enter(Phase::Body);
        let blocks = tokio::select! {
            biased;
            () = refused => return Err(busy()),
            blocks = intake.receive(body, &client, &lease) => blocks?,
        };
        let full = |_| ApiError::new(StatusCode::TOO_MANY_REQUESTS, "too many requests are open: try again");
        let place = intake.places.clone().try_acquire_owned().map_err(full)?;
        Ok(Self {
            engine,
            intake,
            client: client.clone(),
            body: Arc::new((blocks, lease)),
            place,
            received: Instant::now(),
        })
    }
}

impl Upload {
    /// Parses the body and runs `work` on it, away from the thread that streams tokens.
    pub async fn prepare<T: Send + 'static>(
        mut self,
        shape: &'static BodyShape,
        work: impl FnOnce(Parsed) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        if self.body.0.len() > LARGEST_PARSED_BYTES {
            self.shed_images().await?;
        }
        let mut estimate =
            self.inspect(Estimate::of_estimating(self.body.0.len()), |json| Estimate::of(json, shape)).await?;
        if estimate.peak > HEAVIEST_BYTES {
            let (needed, limit) = (estimate.peak >> 20, HEAVIEST_BYTES >> 20);
            let message = format!("the body has too many values: they may take {needed} MiB, and the limit is {limit}");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let grammar = |json: &[u8]| (shape.schemas)(&serde_json::from_slice(json).ok()?).map(grammar_size::of);
        if estimate.has_schemas
            && let Some(size) = self.inspect(estimate, grammar).await?
        {
            estimate = estimate.with_grammar(&size);
            if estimate.peak > HEAVIEST_BYTES {
                let complaint = format!("cannot be enforced: its grammar may take over {} MiB", HEAVIEST_BYTES >> 20);
                return Err(ApiError::invalid(
                    if size.is_mostly_tools { shape.tools } else { shape.format },
                    complaint,
                ));
            }
        }
        let (lane, lease) = self.turn(estimate).await?;
        let Self { engine, body, place, .. } = self;
        aside(move || {
            let (_lane, fields) = (lane, Fields::parse(&json::of(&body.0))?);
            drop(body);
            work(Parsed { fields, engine, share: Share { lease, kept: estimate.kept, _place: place } })
        })
        .await
    }

    async fn shed_images(&mut self) -> Result<()> {
        let within_limit = |json: &[u8]| {
            let (pieces, mut blocks) = (shed(json, LARGEST_PARSED_BYTES), Blocks::default());
            (pieces.iter().map(|piece| piece.len()).sum::<usize>() <= LARGEST_PARSED_BYTES).then(|| {
                pieces.into_iter().for_each(|piece| blocks.extend(piece));
                blocks
            })
        };
        let estimate = Estimate::of_bytes(self.body.0.len() + 2 * LARGEST_PARSED_BYTES);
        let blocks = self.inspect(estimate, within_limit).await?.ok_or_else(too_large)?;
        self.body = Arc::new((blocks, self.body.1.clone()));
        self.body.1.keep(self.body.0.len());
        Ok(())
    }

    /// Runs `look`, which takes what `estimate` says, on the body's JSON.
    async fn inspect<T: Send + 'static>(
        &self,
        estimate: Estimate,
        look: impl FnOnce(&[u8]) -> T + Send + 'static,
    ) -> Result<T> {
        let (turn, body) = (self.turn(estimate).await?, self.body.clone());
        aside(move || {
            let _turn = turn;
            Ok(look(&json::of(&body.0)))
        })
        .await
    }

    /// Waits for a place in the lane of such work, and then for its memory.
    async fn turn(&self, estimate: Estimate) -> Result<(OwnedSemaphorePermit, Arc<Lease>)> {
        let lanes = &self.intake.lanes[usize::from(estimate.guided) + 2 * usize::from(estimate.has_images)];
        let lane = &lanes[LANES.partition_point(|&(heaviest, _)| heaviest < estimate.peak)];
        let place = lane.clone().acquire_owned().await.expect("no lane is closed");
        let lease = self.intake.work.lease(self.client.clone());
        lease.admit(estimate.peak, self.received).await?;
        Ok((place, lease))
    }
}
