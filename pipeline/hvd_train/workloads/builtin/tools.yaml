# Synthetic tool-call prompts. Each request is offered all the tools of its toolbox.
toolboxes:
  - tools:
      get_forecast: {does: Forecast the weather., takes: {city: string, days: integer}}
    requests:
      - What will the weather be in Porto over the next three days?
      - Do I need an umbrella in Glasgow tomorrow?
      - Get a week's forecast for Nairobi.
      - Compare the next two days in Oslo and Bergen.
  - tools:
      convert_money: {does: Convert between currencies., takes: {amount: number, source: string, target: string}}
    requests:
      - How much is 250 euros in yen?
      - Change 19.99 US dollars into pounds.
      - My hotel costs 4200 Mexican pesos. What is that in Canadian dollars?
      - Convert 75 Swiss francs to Indian rupees.
  - tools:
      set_timer: {does: Start a countdown., takes: {minutes: integer, label: string}}
      cancel_timer: {does: Stop a countdown., takes: {label: string}}
    requests:
      - Set a timer for the pasta, 11 minutes.
      - Cancel the laundry timer.
      - Remind me in an hour and a half to move the car.
      - Stop the tea timer and start one of 25 minutes for the bread.
  - tools:
      send_message: {does: Send a text message., takes: {contact: string, text: string}}
    requests:
      - Tell Priya that I will be ten minutes late.
      - Text Dad "The train gets in at 6:15, platform two."
      - Ask Tomas whether he still has my drill.
      - Send "The meeting has moved to room 12" to both Ines and Karl.
  - tools:
      find_trains: {does: List trains between two stations., takes: {origin: string, destination: string, date: string}}
    requests:
      - Find trains from Lyon to Turin on 2025-05-14.
      - I need to get from Leeds to York on 3 June 2025.
      - What runs between Vienna and Graz on 2025-12-24?
      - Look up Kyoto to Osaka on 2025-04-02, and back the next day.
  - tools:
      read_file: {does: Return a file's text., takes: {path: string}}
      move_file: {does: Move or rename a file., takes: {path: string, new_path: string}}
    requests:
      - Show me what is in notes/monday.txt.
      - Rename draft_final2.md to report.md.
      - Move photos/cat.png into the archive folder.
      - Which port does config/server.toml set?
  - tools:
      set_light: {does: Set a room's brightness from 0 to 100., takes: {room: string, level: integer}}
      set_heating: {does: Set the temperature., takes: {celsius: number}}
    requests:
      - Dim the bedroom to 20 percent.
      - It is cold in here. Make it 21.5 degrees.
      - Turn off the lights in the kitchen and the hall.
      - Put the study light on full and the heating at 18.
  - tools:
      add_event: {does: Add a calendar event., takes: {title: string, start: string, minutes: integer}}
    requests:
      - Book the dentist for 2025-03-10 at 14:00, for half an hour.
      - Add a two-hour budget review on 7 April 2025 at nine.
      - Put choir practice in my calendar for 2025-09-18 19:30, 90 minutes.
      - Block 45 minutes for lunch with Mei at noon on 2025-02-21.
  - tools:
      track_order: {does: Say where an order is., takes: {order_id: string}}
      refund_order: {does: Refund an order., takes: {order_id: string, reason: string}}
    requests:
      - Where is order A-20417?
      - The lamp in order B-77310 arrived broken. I want my money back.
      - Have orders C-1002 and C-1003 been sent yet?
      - Refund D-58821, because the shoes are the wrong size.
  - tools:
      loan_payment: {does: Compute a monthly payment., takes: {principal: number, rate: number, years: integer}}
    requests:
      - What would I pay each month on 180000 at 4.2% over 25 years?
      - Work out the instalments for a car loan of 12500, five years, 7%.
      - Can I repay 3000 in two years at 9.9% for under 150 a month?
      - Compare 15 and 30 years for a mortgage of 240000 at 5%.
  - tools:
      find_recipes: {does: Search for recipes., takes: {ingredient: string, max_minutes: integer}}
    requests:
      - Find something with aubergine that takes under 40 minutes.
      - I have a quarter of an hour and some tofu. Any ideas?
      - Look for rhubarb recipes of an hour at most.
      - What can I make from chickpeas in 20 minutes?
  - tools:
      open_ticket: {does: Report a fault., takes: {title: string, urgent: boolean}}
      close_ticket: {does: Close a ticket., takes: {number: integer}}
    requests:
      - The checkout page is down for everyone. Report it at once.
      - Ticket 482 is fixed, so close it.
      - File a low-priority ticket about the typo in the footer.
      - Close 91 and open an urgent one called "Backups fail on Sundays".
  - tools:
      translate: {does: Translate text., takes: {text: string, language: string}}
    requests:
      - How do I say "Where is the nearest pharmacy?" in Greek?
      - Put "Please keep this door closed at all times" into Polish.
      - Translate "Das Paket kommt am Dienstag" into English.
      - I need "Thank you for your patience" in Korean and in Thai.
  - tools:
      play_music: {does: Play matching music., takes: {query: string}}
      set_volume: {does: Set the volume from 0 to 10., takes: {level: integer}}
    requests:
      - Play some quiet piano music.
      - That is too loud. Turn it down to three.
      - Put on sea shanties at volume seven.
      - Mute the speaker.
  - tools:
      book_table: {does: Reserve a restaurant table., takes: {restaurant: string, people: integer, time: string}}
    requests:
      - Reserve a table for four at The Copper Pot at 19:30.
      - Get my wife and me into Casa Verde at eight tonight.
      - We are a party of eleven. Try Harbour Grill at 13:00.
      - Book breakfast for one at Juniper, quarter past seven.
  - tools:
      restart_service: {does: Restart a service., takes: {name: string}}
      tail_log: {does: Show a service's last log lines., takes: {name: string, lines: integer}}
    requests:
      - Restart the billing service.
      - Show the last 50 lines from the mailer.
      - Why did the scheduler crash? Look at its 200 latest log lines.
      - Restart search, then show me ten lines of its log.
