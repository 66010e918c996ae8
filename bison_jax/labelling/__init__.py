"""This package chooses texts, and has a person or a teacher label them.

choosing.py      picks the texts that would teach a model most
sheet.py         lays them out with the model's answers, for a person
prompt.py        says what a teacher is told, and whether its answer fits
teacher.py       asks a server with OpenAI's chat route
answers_file.py  keeps the answers as they come
asking.py        has a teacher label many texts
"""
