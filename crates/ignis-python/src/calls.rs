//! Turns Python's arguments into calls, and makes them.

use std::sync::Arc;
use std::time::Duration;

use ignis::cuda::{Event, Stream};
use ignis::raw::{Call, Collective, Counts, DeviceWork, Message, Region, Regions, Route};
use ignis::{Op, Source};
use pyo3::prelude::*;

use crate::communicator::Shared;
use crate::element::Element;
use crate::error::{Raise, invalid};
use crate::natural;
use crate::pending::{Flight, Pending};
use crate::view::View;
use crate::waiting::duration;

type Any<'py> = Bound<'py, PyAny>;

/// `_native.pyi` names the fields. The collective is its place in `Collective::ALL`.
type Arguments<'py> = (
    usize,
    Option<Any<'py>>,
    Option<Any<'py>>,
    bool,
    Any<'py>,
    Any<'py>,
    Option<Any<'py>>,
    Option<f64>,
    Option<f64>,
);

/// Whether it sends, the buffer, the peer, and the tag.
pub type Transfer<'py> = (bool, Any<'py>, Option<Any<'py>>, Any<'py>);

fn view(shared: &Shared, object: &Any<'_>, is_written: bool, stream: usize) -> PyResult<View> {
    let view = View::of(object, stream)?;
    match (view.on_gpu, &shared.gpu) {
        (true, None) => Err(invalid("the buffer is on a GPU; use a communicator from `for_device`")),
        (false, Some(_)) => Err(invalid("the buffer is in host memory, but the communicator is for a GPU")),
        _ if is_written => view.for_writing(),
        _ => Ok(view),
    }
}

fn queue_on_gpu(
    py: Python<'_>,
    shared: &Arc<Shared>,
    work: DeviceWork,
    views: Vec<View>,
    stream: usize,
) -> PyResult<Pending> {
    let (gpu, device) = shared.gpu.as_ref().expect("the communicator is for a GPU");
    let queue = || {
        // SAFETY: the caller vouches for the stream, as with any CUDA library.
        let prepared = unsafe { Stream::from_raw(*device, stream as _) }
            .and_then(|stream| Ok((stream, Event::new(*device)?)));
        let is_collective = matches!(work, DeviceWork::Collective(_));
        let (stream, end) = prepared.inspect_err(|_| _ = is_collective.then(|| gpu.refuse()))?;
        // SAFETY: the flight holds the views until the stream has passed `end`.
        let queued = unsafe { gpu.queue(work, &stream) };
        // A refusal leaves the stream alone, as one that is being captured needs.
        if queued.is_ok() || shared.communicator.error().is_some() {
            end.record(&stream)?;
        }
        Ok((queued, end))
    };
    let (queued, end) = py.detach(queue).map_err(ignis::memory::Error::raise)?;
    let pending = Pending::new(shared, Flight::on_gpu(end, views));
    queued.map(|()| pending).inspect_err(|_| shared.tell()).map_err(Raise::raise)
}

pub fn describe(shared: &Shared, arguments: &Any<'_>, stream: usize) -> PyResult<(Call, Vec<View>)> {
    let (index, input, output, in_place, op, root, counts, factor, timeout): Arguments<'_> =
        arguments.extract()?;
    let (collective, root) = (Collective::ALL[index], natural("root", &root)?);
    let timeout = timeout.map(duration).transpose()?;
    let is_root = root == shared.communicator.rank();
    let is_written = match collective {
        Collective::Barrier => return Ok((Call { timeout, ..Call::barrier() }, Vec::new())),
        Collective::Reduce | Collective::Gather => is_root,
        Collective::Broadcast | Collective::Scatter => !(is_root && in_place),
        _ => true,
    };
    let input = input.map(|input| view(shared, &input, in_place && is_written, stream)).transpose()?;
    let output = output.map(|output| view(shared, &output, is_written, stream)).transpose()?;
    let [from, into] = [&input, &output].map(|side| side.as_ref().map_or(Region::EMPTY, View::region));
    let regions = if in_place { Regions::InPlace(from) } else { Regions::Apart(from, into) };
    let views: Vec<View> = input.into_iter().chain(output).collect();
    let element = match &views[..] {
        [] => return Err(invalid(format!("{collective} was given no buffer"))),
        [input, output] if input.element != output.element => {
            return Err(invalid(format!(
                "the input holds {:?}, but the output {:?}",
                input.element, output.element
            )));
        }
        [first, ..] => first.element,
    };
    let call = Call {
        op: if collective.reduces() { element.op(op.extract()?)? } else { Op::Sum },
        root,
        uneven: counts.map(|counts| uneven(&counts, element)).transpose()?,
        factor: factor.map(|factor| element.factor(factor)).transpose()?,
        timeout,
        ..Call::new(collective, element.carrier().0, regions)
    };
    Ok((call, views))
}

fn uneven(lists: &Any<'_>, element: Element) -> PyResult<Box<Counts>> {
    let read = |side: usize| -> PyResult<Vec<usize>> {
        let scaled =
            |count: PyResult<Any<'_>>| Ok(natural("count", &count?)?.saturating_mul(element.carrier().1));
        // One more than is ever right, so that an endless iterator is refused.
        lists.get_item(side)?.try_iter()?.take(ignis::raw::MOST_RANKS + 1).map(scaled).collect()
    };
    Ok(Box::new(Counts { counts: read(0)?, receive_counts: read(1)? }))
}

pub fn collective(
    py: Python<'_>,
    shared: &Arc<Shared>,
    call: Call,
    views: Vec<View>,
    wait: bool,
    stream: usize,
) -> PyResult<Option<Pending>> {
    if shared.gpu.is_some() && call.collective != Collective::Barrier {
        return queue_on_gpu(py, shared, DeviceWork::Collective(call), views, stream)
            .map(|pending| (!wait).then_some(pending));
    }
    shared.synchronize(py)?;
    let driver = shared.communicator.raw();
    if wait {
        // SAFETY: the views hold the memory until this returns. Python cannot rule out a race on its contents.
        return shared.wait(py, |stop| unsafe { driver.run(&call, stop) }).map(|()| None);
    }
    // SAFETY: the flight holds the views until the call has ended.
    let started = py.detach(|| unsafe { driver.queue(call) }.inspect(|_| driver.wake_progress_thread()));
    Ok(Some(Pending::new(shared, Flight::on_host(vec![started.map_err(Raise::raise)?], views))))
}

pub fn messages(
    py: Python<'_>,
    shared: &Arc<Shared>,
    transfers: Vec<Transfer<'_>>,
    timeout: Option<Duration>,
    start: bool,
    stream: usize,
) -> PyResult<Pending> {
    let driver = shared.driver()?;
    let describe = |(sends, buffer, peer, tag): Transfer<'_>| {
        let view = view(shared, &buffer, !sends, stream)?;
        let route = match (sends, peer.map(|peer| natural("peer", &peer)).transpose()?) {
            (true, peer) => Route::To(peer.ok_or_else(|| invalid("a send must name its peer"))?),
            (false, peer) => Route::From(peer.map_or(Source::Any, Source::Rank)),
        };
        let tag = tag
            .extract()
            .map_err(|_| invalid(format!("the tag is {tag:?}; give a whole number from 0 to 2**32 - 1")))?;
        let message =
            Message { route, tag, data_type: view.element.carrier().0, region: view.region(), timeout };
        driver.check_message(&message).map_err(Raise::raise)?;
        Ok((message, view))
    };
    let (messages, views): (Vec<Message>, Vec<View>) =
        transfers.into_iter().map(describe).collect::<PyResult<_>>()?;
    if shared.gpu.is_some() {
        return queue_on_gpu(py, shared, DeviceWork::Messages(messages), views, stream);
    }
    // SAFETY: the flight holds the views until the calls have ended. All were checked, so all are queued.
    let started = messages.into_iter().map(|message| unsafe { driver.queue_message(message) });
    let started = started.collect::<Result<_, _>>().map_err(Raise::raise)?;
    if start {
        py.detach(|| driver.wake_progress_thread());
    }
    Ok(Pending::new(shared, Flight::on_host(started, views)))
}
