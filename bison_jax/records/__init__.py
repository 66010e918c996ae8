"""A record is a target that is a JSON object or list. A model writes fields, and code the JSON.

    {"intent": "book", "for": ["Ann", "Bo"]}   <->   [intent=book] [for] Ann [for] Bo

values.py     reads and writes JSON, with each number as it was written
schema.py     lists the fields that a model has tokens for
learning.py   finds that schema in the training targets
taking_apart.py and assembling.py  go from a record to its entries, and back
structure.py  says which field may follow which
"""
