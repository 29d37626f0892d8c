"""From drawn tokens to a reply, whatever drew them."""

from collections.abc import Callable, Sequence

from reinforge.core.protocols import Reply, Request
from reinforge.core.records import Draw, Finish, Sampling
from reinforge.sampling.next_token import SampledToken


def finish_of(
    drawn: Sequence[SampledToken], sampling: Sampling, decode: Callable[[Sequence[int]], str]
) -> Finish | None:
    """How the last token ends the reply, if it does."""
    if drawn[-1].token in sampling.stop_ids:
        return Finish.STOP
    if sampling.stop_strings:
        # A token is at least a byte; one more, as decoding may strip a leading space.
        reach = max(len(text.encode()) for text in sampling.stop_strings) + 1
        tail = decode([each.token for each in drawn[-reach:]])
        if any(text in tail for text in sampling.stop_strings):
            return Finish.STOP
    return Finish.LENGTH if len(drawn) >= sampling.max_tokens else None


def reply_of(
    request: Request,
    drawn: Sequence[SampledToken],
    versions: Sequence[int],
    finish: Finish,
    exact: bool = True,
    knows_entropies: bool = True,
) -> Reply:
    sampling, temperatures = request.sampling, tuple(each.temperature for each in drawn)
    record = Draw(
        sampling=sampling,
        logprobs=tuple(each.logprob for each in drawn),
        entropies=tuple(each.entropy for each in drawn),
        versions=tuple(versions),
        support=tuple(each.support for each in drawn if each.support is not None) or None,
        temperatures=temperatures if sampling.temperature_rule else None,
        context=hash(request.ids),
        exact=exact,
        knows_entropies=knows_entropies,
    )
    return Reply(tuple(each.token for each in drawn), finish, record)
