"""The unmodified packages of OpenAI, Cohere and LangChain against a live server, compared with PyTorch."""

import io
import time

import av
import cohere
import numpy as np
import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings

from aitune_triton.gateway import audio
from aitune_triton.gateway.errors import ApiError
from tests.support.clients import wait_until

pytestmark = [pytest.mark.xdist_group("gateway"), pytest.mark.filterwarnings("ignore:deprecated")]

TEXTS = [f"{number} naïve" for number in range(9)]
MESSAGES = [{"role": role, "content": f"Said by {role}"} for role in ("system", "user", "assistant", "user")]


@pytest.fixture
def address(gateway):
    return {"base_url": f"{gateway.url}/v1", "api_key": gateway.key, "max_retries": 0}


@pytest.fixture
def client(address):
    with openai.OpenAI(**address) as client:
        yield client


def text_of(responses):
    return "".join(response.get("text", "") for response in responses)


def say(content):
    return [{"role": "user", "content": content}]


def test_the_entries_are_listed_without_their_parts(client):
    names = ["chat", "complete", "embed", "hear", "nested", "rank", "remember", "total"]
    assert [model.id for model in client.models.list()] == names
    assert client.models.retrieve("embed").id == "embed"


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "dimensions": 6}])
def test_embeddings_of_more_texts_than_the_model_takes_at_once(client, in_pytorch, options):
    data = client.embeddings.create(model="embed", input=TEXTS, **options).data
    assert [item.index for item in data] == list(range(9))
    np.testing.assert_allclose([item.embedding for item in data], in_pytorch("embed", text=TEXTS), atol=1e-5)


def test_langchain_embeds_and_its_token_ids_are_refused(address, client, in_pytorch):
    embeddings = OpenAIEmbeddings(model="embed", check_embedding_ctx_length=False, **address)
    np.testing.assert_allclose(embeddings.embed_documents(TEXTS), in_pytorch("embed", text=TEXTS), atol=1e-5)
    np.testing.assert_allclose([embeddings.embed_query("one")], in_pytorch("embed", text=["one"]), atol=1e-5)
    for ids in ([1, 2], [[1, 2], [3]]):  # As LangChain sends by default, after it has downloaded tiktoken's tables.
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            client.embeddings.create(model="embed", input=ids)


def test_chat(client, in_pytorch):
    expected = text_of(in_pytorch("chat", messages=MESSAGES, max_tokens=7, temperature=0.5))
    reply = client.chat.completions.create(model="chat", messages=MESSAGES, max_completion_tokens=7, temperature=0.5)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (expected, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (4, 7, 11)
    (choice,) = client.chat.completions.create(
        model="chat", messages=MESSAGES, temperature=0.5, stop=expected[3]
    ).choices
    assert (choice.message.content, choice.finish_reason) == (expected.partition(expected[3])[0], "stop")


def test_chat_takes_parts_nulls_and_the_defaults_of_what_the_model_lacks(client, in_pytorch):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"], "name": None}]
    unset = {"top_p": 1.0, "n": 1, "presence_penalty": 0, "stop": None, "tools": [], "logit_bias": None}
    reply = client.chat.completions.create(model="chat", messages=messages, **unset)
    assert reply.choices[0].message.content == text_of(in_pytorch("chat", messages=say("a\nb")))


def test_streamed_chat(client, in_pytorch):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *pieces, end, counts = client.chat.completions.create(model="chat", messages=MESSAGES, **options)
    assert [piece.choices[0].delta.content for piece in pieces] == list(text_of(in_pytorch("chat", messages=MESSAGES)))
    assert (pieces[0].choices[0].delta.role, end.choices[0].finish_reason) == ("assistant", "length")
    assert (counts.choices, counts.usage.completion_tokens) == ([], 12)


def test_langchain_chats_and_completes(address, in_pytorch):
    chat, expected = ChatOpenAI(model="chat", **address), text_of(in_pytorch("chat", messages=say("Why?")))
    reply = chat.invoke("Why?")
    assert (reply.content, reply.usage_metadata["output_tokens"]) == (expected, 12)
    assert "".join(chunk.content for chunk in chat.stream("Why?")) == expected
    text = OpenAI(model="complete", temperature=1, seed=3, **address).invoke("Once")
    assert text == in_pytorch("complete", seed=3, prompt="Once", max_tokens=256)["text"]


@pytest.mark.parametrize(("max_tokens", "reason"), [(3, "length"), (9, "stop")])
def test_completions_of_several_prompts_with_a_seed(client, in_pytorch, max_tokens, reason):
    request = {"model": "complete", "prompt": ["a", "bcd"], "max_tokens": max_tokens, "seed": 5}
    texts = [in_pytorch("complete", seed=5, prompt=text, max_tokens=max_tokens)["text"] for text in request["prompt"]]
    reply = client.completions.create(**request)
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(text, reason) for text in texts]
    assert reply.usage.completion_tokens == len("".join(texts))
    chunks = [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)]
    expected = [(0, texts[0], None), (0, "", reason), (1, texts[1], None), (1, "", reason)]
    assert [(chunk.index, chunk.text, chunk.finish_reason) for chunk in chunks] == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"top_p": 0.5},
        {"top_p": True},
        {"n": 2},
        {"top_k": 3},
        {"temperature": "hot"},
        {"max_tokens": 0},
        {"max_tokens": 1.5},
        {"stop": [1]},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"messages": []},
        {"messages": say([{"type": "image_url", "image_url": {"url": "data:,"}}])},
    ],
    ids=str,
)
def test_what_the_model_cannot_follow_is_refused_by_name(client, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(model="chat", messages=MESSAGES, extra_body=fields)
    assert [caught.value.param] == list(fields)


def test_errors_become_the_clients_own(client):
    with pytest.raises(openai.NotFoundError, match="chat, complete, embed"):
        client.embeddings.create(model="text-embedding-3-small", input="a")
    with pytest.raises(openai.BadRequestError, match="does not declare api"):
        client.embeddings.create(model="chat", input="a")
    with pytest.raises(openai.BadRequestError, match="gives 6 dimensions"):
        client.embeddings.create(model="embed", input="a", dimensions=3)
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="another").models.list()
    for stream in (False, True):
        with pytest.raises(openai.BadRequestError, match="past the context"):
            client.chat.completions.create(model="chat", messages=say("a" * 501), stream=stream)
    with pytest.raises(openai.InternalServerError, match="it broke"):
        client.chat.completions.create(model="chat", messages=say("fail"))
    stream = client.chat.completions.create(model="chat", messages=say("fail"), stream=True)
    assert next(stream).choices[0].delta.content
    with pytest.raises(openai.APIError, match="it broke"):
        next(stream)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_stops_its_work(client, tmp_path, stream):
    progress = tmp_path / "progress"
    request = {"model": "chat", "messages": say(str(progress)), "max_tokens": 50_000}
    if stream:
        with client.chat.completions.create(**request, stream=True) as chunks:
            next(chunks), next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.chat.completions.create(**request, timeout=1)

    def has_stopped():
        before = progress.read_text()
        time.sleep(0.5)
        return progress.read_text() == before

    wait_until(lambda: progress.exists() and has_stopped(), seconds=30)


def test_both_versions_of_coheres_rerank(gateway, in_pytorch):
    documents = ["a", "b a b", "a a a a", "", "cc"]
    scores = in_pytorch("rank", query="a", documents=documents)
    best, request = scores.topk(3), {"model": "rank", "query": "a", "top_n": 3}
    first = cohere.Client(gateway.key, base_url=gateway.url)
    old = first.rerank(documents=[{"text": text} for text in documents], return_documents=True, **request).results
    new = cohere.ClientV2(gateway.key, base_url=gateway.url).rerank(documents=documents, **request).results
    for results in (old, new):
        assert [result.index for result in results] == best.indices.tolist()
        assert [result.relevance_score for result in results] == pytest.approx(best.values.tolist())
    assert [result.document.text for result in old] == [documents[index] for index in best.indices]
    assert len(first.rerank(query="a", documents=documents).results) == 5


def recording(container, codec, rate):
    """Two seconds at 440 Hz, in two channels whose mean has the amplitude 0.4."""
    tone, file = np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate, dtype="f"), io.BytesIO()
    frame = av.AudioFrame.from_ndarray(np.stack([0.6 * tone, 0.2 * tone]), format="fltp", layout="stereo")
    frame.sample_rate = rate
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(
    "encoding",
    [
        ("wav", "pcm_s16le", 44100),
        ("flac", "flac", 8000),
        ("mp3", "mp3", 22050),
        ("mp4", "aac", 48000),
        ("ogg", "libopus", 48000),
        ("webm", "libopus", 48000),
    ],
    ids=lambda encoding: encoding[0],
)
def test_a_recording_reaches_the_model_in_mono_at_its_rate(client, encoding):
    reply = client.audio.transcriptions.create(model="hear", file=recording(*encoding), language="fr")
    assert reply.text == "fr: 2.0 s, 440 Hz, 0.4"


def test_the_other_forms_of_a_transcription(client):
    request, text = {"model": "hear", "file": recording("flac", "flac", 8000)}, "en: 2.0 s, 440 Hz, 0.4"
    assert client.audio.transcriptions.create(**request, response_format="text", temperature=0) == text
    piece, end = client.audio.transcriptions.create(**request, stream=True)
    assert (piece.delta, end.text) == (text, text)
    for fields in ({"response_format": "srt"}, {"prompt": "Names"}, {"file": b"no audio"}):
        with pytest.raises(openai.BadRequestError) as caught:
            client.audio.transcriptions.create(**request | fields)
        assert [caught.value.param] == list(fields)


def test_a_small_file_cannot_grow_without_bound(client, monkeypatch):
    with pytest.raises(openai.BadRequestError, match="sampling rate"):
        client.audio.transcriptions.create(model="hear", file=recording("wav", "pcm_s16le", 10))
    monkeypatch.setattr(audio, "MAX_SECONDS", 1)
    with pytest.raises(ApiError, match="over the limit of 1 s"):
        audio.decode_audio(recording("flac", "flac", 8000), 8000)


def test_a_playlist_is_not_followed(client, tmp_path):
    (tmp_path / "private.mp3").write_bytes(recording("mp3", "mp3", 22050))
    playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{tmp_path}/private.mp3\n#EXT-X-ENDLIST\n"
    with pytest.raises(openai.BadRequestError, match="cannot be decoded"):
        client.audio.transcriptions.create(model="hear", file=("list.m3u8", playlist.encode()))
