"""Damage to bytes and to JSON values."""

import copy

EDGES = [0, 1, -1, 2, 3, 7, 33, 255, 4097, 2**20, 2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**63 - 1, -(2**63)]


def nearby(number, rng):
    return rng.choice([number + 1, number - 1, -number, 2 * number, rng.choice(EDGES), rng.choice(EDGES)])


def damaged_bytes(content, rng, alphabet=None):
    start = rng.randrange(len(content) + 1)
    end = start + rng.choice([0, 1, 1, 1, 2, 8])
    new = bytes(rng.choices(alphabet or range(256), k=rng.choice([0, 1, 1, 2, end - start])))
    return content[:start] if rng.random() < 0.1 else content[:start] + new + content[end:]


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def damaged_json(value, rng):
    value = copy.deepcopy(value)
    for _ in range(rng.choice([1, 1, 2, 3])):
        if not (everywhere := list(places(value))):
            break
        (holder, key), (other, name) = rng.choices(everywhere, k=2)
        alike = [each[index] for each, index in everywhere if type(each[index]) is type(holder[key])]
        match rng.randrange(6):
            case 0 | 1 if type(holder[key]) is int:
                holder[key] = nearby(holder[key], rng)
            case 2:
                del holder[key]
            case 3 if isinstance(holder, list):
                holder.insert(key, copy.deepcopy(holder[key]))
            case 4:
                odd = [None, True, [], {}, [[]], 1.5, 1e308, float("nan"), 10**30, "", "\ud800", other[name]]
                holder[key] = copy.deepcopy(rng.choice(odd))
            case _:
                holder[key] = copy.deepcopy(rng.choice(alike))
    return value
