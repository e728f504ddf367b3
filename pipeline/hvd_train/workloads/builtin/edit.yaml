# Synthetic edit tasks. An instruction is used only for functions that have what it names:
# {name} is the function, {argument} its first parameter, {variable} a local variable.
prompt: |-
  {instruction} Reply with the whole edited function.

  ```python
  {code}
  ```
instructions:
  - Rename the function `{name}` to `{name}_v2`.
  - Add type hints to the signature of `{name}`.
  - Give `{name}` a one-line docstring, replacing any that it has.
  - Make `{name}` print its own name when it is called.
  - Add a keyword parameter `verbose=False` to `{name}`.
  - Remove the comments and the docstring from `{name}`, and change nothing else.
  - Add a comment above the last statement of `{name}` that says what it does.
  - Turn `{name}` into an `async` function.
  - Wrap the body of `{name}` in try/except, logging any exception and raising it again.
  - Rename the parameter `{argument}` to `{argument}_in` everywhere in this function.
  - Make this function raise ValueError when `{argument}` is None.
  - Log the value of `{argument}` with `logging.debug` at the start of this function.
  - Rename the variable `{variable}` to `new_{variable}` everywhere in this function.
  - Print `{variable}` right after it is first assigned.
