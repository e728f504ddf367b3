# Synthetic text-to-SQL prompts.
prompt: |-
  {schema}

  Write one SQL query that answers: {question}
databases:
  library:
    tables:
      - books (id INT, title TEXT, author TEXT, year INT)
      - loans (book_id INT, member TEXT, due DATE, returned BOOL)
    questions:
      - Which books were published before 1950?
      - How many books has each author written?
      - Which members have a loan that is not yet returned?
      - Which titles have never been lent?
  bakery:
    tables:
      - products (id INT, name TEXT, price REAL)
      - sales (product_id INT, day DATE, quantity INT)
    questions:
      - What are the three most expensive products?
      - How many items were sold on each day?
      - What revenue did each product bring in?
      - Which products cost more than the average?
  clinic:
    tables:
      - doctors (id INT, name TEXT, speciality TEXT)
      - visits (doctor_id INT, patient TEXT, day DATE, minutes INT)
    questions:
      - List the cardiologists in alphabetical order.
      - What is the average length of a visit for each doctor?
      - Which patients came more than five times?
      - Which speciality had the most visits?
  ferries:
    tables:
      - ships (id INT, name TEXT, seats INT)
      - crossings (ship_id INT, origin TEXT, destination TEXT, passengers INT)
    questions:
      - Which ship has the most seats?
      - How many crossings left from Dover?
      - Which crossings were full?
      - How many passengers arrived at each destination?
  school:
    tables:
      - pupils (id INT, name TEXT, class TEXT)
      - marks (pupil_id INT, subject TEXT, score INT)
    questions:
      - How many pupils are in each class?
      - Who has the highest score in chemistry?
      - Which subjects have an average score below 60?
      - Which pupils have no marks yet?
  weather:
    tables:
      - stations (id INT, town TEXT, altitude INT)
      - readings (station_id INT, day DATE, celsius REAL, rain_mm REAL)
    questions:
      - Which stations lie above 1000 metres?
      - What was the lowest temperature in each town?
      - On how many days did station 4 record no rain?
      - Which town had the most rain in total?
  payroll:
    tables:
      - staff (id INT, name TEXT, team TEXT, salary INT, manager_id INT, hired DATE)
    questions:
      - Who was hired after 1 March 2022?
      - What does each team cost in salaries?
      - Who earns more than their manager?
      - What is the second highest salary?
  music:
    tables:
      - albums (id INT, title TEXT, artist TEXT)
      - tracks (album_id INT, name TEXT, seconds INT, plays INT)
    questions:
      - Which tracks last longer than six minutes?
      - How long is each album in total?
      - Which five artists have the most plays?
      - Which album titles contain the word Night?
  football:
    tables:
      - clubs (id INT, name TEXT, city TEXT)
      - matches (home_id INT, away_id INT, home_goals INT, away_goals INT)
    questions:
      - How many matches ended in a draw?
      - Which cities have more than one club?
      - How many home wins does each club have?
      - What is the largest number of goals in one match?
  warehouse:
    tables:
      - parts (id INT, name TEXT, stock INT, minimum INT, supplier_id INT)
      - suppliers (id INT, name TEXT, country TEXT)
    questions:
      - Which parts are below their minimum stock?
      - Which countries do the suppliers come from?
      - List each part with its supplier's name.
      - Which supplier provides the most parts?
  hotel:
    tables:
      - rooms (number INT, beds INT, rate REAL)
      - stays (room_number INT, guest TEXT, arrival DATE, nights INT)
    questions:
      - What is the cheapest room with two beds?
      - Which guests stayed longer than a week?
      - How much did each guest pay in total?
      - How many stays began in July 2024?
  helpdesk:
    tables:
      - tickets (id INT, subject TEXT, status TEXT, priority INT, agent TEXT, opened DATE)
    questions:
      - How many tickets are there in each status?
      - What is the oldest open ticket?
      - Which tickets have no agent?
      - Which agents have closed at least ten tickets?
  orchard:
    tables:
      - trees (id INT, variety TEXT, planted INT)
      - harvests (tree_id INT, year INT, kilos REAL)
    questions:
      - How many different varieties are grown?
      - How many kilos were picked each year?
      - Which variety gives the most per tree on average?
      - Which trees gave nothing in 2023?
  cinema:
    tables:
      - films (id INT, title TEXT, genre TEXT, minutes INT)
      - reviews (film_id INT, critic TEXT, stars INT)
    questions:
      - Which comedies are shorter than 90 minutes?
      - What is each film's average number of stars?
      - Which critics have never given five stars?
      - Which genre has the most reviews?
  bank:
    tables:
      - accounts (id INT, owner TEXT, branch TEXT, balance REAL)
      - payments (account_id INT, amount REAL, day DATE)
    questions:
      - Which accounts are overdrawn?
      - What is the total balance at each branch?
      - Who made a payment of more than 5000?
      - When was each account's latest payment?
  bicycles:
    tables:
      - docks (id INT, street TEXT, slots INT)
      - rides (start_dock INT, end_dock INT, rider TEXT, km REAL)
    questions:
      - Which docks have between 10 and 20 slots?
      - How many rides ended where they began?
      - Which rider has covered the greatest distance?
      - From which street do most rides start?
