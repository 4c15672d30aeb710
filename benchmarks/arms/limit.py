"""A plain aiohttp loop: sorted prompts through a sliding window, with no Beam, checks or checkpoint."""

import asyncio

import aiohttp

from benchmarks.arms import read_rows, write_rows

IN_FLIGHT = 64


def sliding_window(input_path, output_path, model_name, urls):
    rows = sorted(read_rows(input_path), key=lambda row: row["prompt"])
    waiting = iter(rows)

    async def keep_sending(session):
        for row in waiting:
            body = {"model": model_name, "prompt": row["prompt"], "temperature": 0, **row["params"]}
            async with session.post(f"{urls[0]}/completions", json=body, raise_for_status=True) as reply:
                row["answer"] = (await reply.json())["choices"][0]["text"]

    async def send_all():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(keep_sending(session) for _ in range(IN_FLIGHT)))

    asyncio.run(send_all())
    write_rows(output_path, rows)
