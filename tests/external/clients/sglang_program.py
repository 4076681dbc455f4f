"""Programs in SGLang's front-end language. Run in SGLang's own environment, with a router's URL."""

import json
import sys

import sglang as sgl

CITIES = [" Rome", " Paris", " New York City"]


@sgl.function
def capital(s, country):
    s += f"The capital of {country} is" + sgl.gen("city", max_tokens=8, temperature=0, stop=[".", ","])


@sgl.function
def choose(s, country):
    s += f"The capital of {country} is" + sgl.select("city", CITIES)


@sgl.function
def forked(s, countries):
    s += "Some facts of geography.\n"
    forks = s.fork(len(countries))
    for fork, country in zip(forks, countries, strict=True):
        fork += f"The capital of {country} is" + sgl.gen("city", max_tokens=1, temperature=0)
    forks.join()


@sgl.function
def constrained(s):
    s += "The server's address is " + sgl.gen("address", regex=r"(\d{1,3}\.){3}\d{1,3}", temperature=0)
    s += "\nIts port is " + sgl.gen_int("port", max_tokens=4, temperature=0)
    s += "\nIt is up: " + sgl.gen("up", dtype=bool, temperature=0)


@sgl.function
def chat(s):
    s += sgl.user("Say hello.")
    s += sgl.assistant(sgl.gen("reply", max_tokens=6, temperature=0, return_logprob=True, top_logprobs_num=2))


def main(url):
    backend = sgl.RuntimeEndpoint(url, chat_template_name="chatml")
    sgl.set_default_backend(backend)
    sgl.flush_cache()
    batch = capital.run_batch([{"country": "France"}, {"country": "Japan"}])
    typed, talk = constrained.run(), chat.run()
    results = {
        "gen": capital.run(country="France")["city"],
        "streamed": "".join(capital.run(country="France", stream=True).text_iter("city")),
        "batch": [state["city"] for state in batch],
        "select": [choose.run(country=country)["city"] for country in ("France", "Italy")],
        "fork": forked.run(countries=["France", "Japan"])["city"],
        "regex": [typed[name] for name in ("address", "port", "up")],
        "chat": talk["reply"],
        "logprobs": talk.get_meta_info("reply")["output_top_logprobs"],
        "decode_workers": len(sgl.get_server_info()["decode"]),
    }
    with open("results.json", "w") as file:
        json.dump(results, file)


if __name__ == "__main__":
    main(sys.argv[1])
