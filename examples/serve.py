"""Serves model.plait, from the current folder, with FastAPI: uvicorn serve:app --workers 4

POST /run takes a JSON object of nested lists by input name, and answers with one by output name.
"""

from typing import Any

from fastapi import FastAPI, HTTPException

import plait

TIMEOUT_SECONDS = 2

# One thread a process, and the processes share the weights.
model = plait.load_compiled("model.plait", threads=1, mmap=True)
app = FastAPI()


@app.post("/run")
async def run(inputs: dict[str, Any]) -> dict[str, Any]:
    try:
        outputs = await model.run_async(inputs, timeout=TIMEOUT_SECONDS)
    except plait.Error as error:
        is_overloaded = isinstance(error, TimeoutError | MemoryError)
        raise HTTPException(503 if is_overloaded else 422, str(error)) from None
    return {name: array.tolist() for name, array in outputs.items()}
